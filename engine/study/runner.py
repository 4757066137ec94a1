"""Run a study a cell at a time, keeping each as it finishes."""

import gc
from collections.abc import Iterator
from functools import cache, partial

from msgspec.structs import replace

from voirdire.engine.core.events import Progress, ProgressCallback
from voirdire.engine.core.progress import run_to_completion
from voirdire.engine.core.registry import EXPLAINERS
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.models.local.cost_estimate import CostEstimate
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.study.grid import Cell, CellPlan, CellStore, NamedStudy, plan_cells
from voirdire.engine.study.schema import Study
lazy from voirdire.engine.explain.explainer_evaluation import run_trial
lazy from voirdire.engine.study.cost_estimate import estimate_study_cost
lazy from voirdire.engine.study.training import train_cell_model

# Raise this when a change to training or explaining would alter a cell.
CELL_VERSION = 2


class StudyRunner:
    def __init__(
        self, study: Study, notebook: CellStore, report: ProgressCallback = lambda _: None
    ) -> None:
        self._study, self._cell_store, self._report = study, notebook, report
        self._model_cache = ModelCache(study.device)
        self._get_loader = cache(lambda name: ModelLoader(name, self._model_cache, report))
        self.plans = plan_cells(study)
        self.named_study = NamedStudy(
            compute_digest(study, [p.split for p in self.plans])[:8], study
        )

    def estimate_cost(self) -> CostEstimate:

        def is_stored(plan: CellPlan) -> bool:
            at_hand = all(
                source.checkpoint.find_local_directory() for source in self._list_loaders(plan)
            )
            return at_hand and self._cell_store.find_cell(self._compute_cell_key(plan)) is not None

        left = [(plan, self._list_loaders(plan)) for plan in self.plans if not is_stored(plan)]
        return estimate_study_cost(self._study, left, len(self.plans), self._model_cache)

    def run_cells(self) -> Iterator[Cell]:
        """Every cell, whether it was kept before or is run now."""
        for place, planned in enumerate(self.plans):
            key, names = self._compute_cell_key(planned), planned.cell
            cell = self._cell_store.find_cell(key) or self._run_cell(place, planned)
            cell = replace(cell, task=names.task, model=names.model)
            self._cell_store.save_cell(self.named_study, place, key, cell)
            yield cell

    def _list_loaders(self, plan: CellPlan) -> list[ModelLoader]:
        learner = plan.model_config
        return list(
            map(self._get_loader, [learner.model, *[learner.t5] * learner.uses_prompt_search])
        )

    def _compute_cell_key(self, plan: CellPlan) -> str:
        """Names and paths are left out, so that studies can share a cell."""
        study, prints = self._study, [source.content_hash for source in self._list_loaders(plan)]
        learner = replace(plan.model_config, model="", name="", seeds=None, t5="")
        settings = (
            study.explainers,
            study.unit,
            study.passes_per_unit,
            study.epochs,
            study.min_steps,
        )
        return compute_digest(
            CELL_VERSION, prints, learner, plan.prompt, plan.split, plan.cell.seed, settings
        )

    def _run_cell(self, place: int, plan: CellPlan) -> Cell:
        cell, study, test = plan.cell, self._study, plan.split.test
        name = f"{cell.task}, {cell.model}, size {cell.training_size}, seed {cell.seed}"

        def report_progress(progress: Progress) -> None:
            task = f"Cell {place + 1} of {len(self.plans)} ({name}) · {progress.task}"
            self._report(replace(progress, task=task))

        gc.collect()  # the last cell's model, before this one's is loaded
        learned = run_to_completion(
            train_cell_model(study, plan, self._get_loader), report_progress
        )
        explainers, trials = {name: EXPLAINERS.load(name) for name in study.explainers}, []
        for done, example in enumerate(test):
            report_progress(Progress("Explaining", done, len(test)))
            subject, label = learned.build_target(example), cell.labels.index(example.label)
            if "shapley" in explainers:
                passes = max(32, study.passes_per_unit * len(subject.spans))
                explainers["shapley"] = partial(explainers["shapley"], passes=passes)
            trials.append(
                run_trial(subject, label, explainers, example.rationale, learned.label_token_ids)
            )
        return replace(cell, prompt=learned.prompt, trials=tuple(trials))
