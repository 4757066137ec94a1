"""The cells of a study's grid, before and after they are run."""

from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec import field

from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.registry import EXPLAINERS
from voirdire.engine.records import ExplainerTrial, Record
from voirdire.engine.study.data import read_examples
from voirdire.engine.study.prompts import resolve_prompt_config
from voirdire.engine.study.schema import PromptConfig, Study, StudyModelConfig, TrainingMethod
from voirdire.engine.study.splits import DatasetSplitter, DataSplit


class Cell(Record, frozen=True):
    """One model, trained once, with every explainer tried on the task's test examples."""

    task: str = field(name="task")
    model: str = field(name="model")
    kind: TrainingMethod = field(name="kind")
    training_size: int = field(name="size")
    seed: int = field(name="seed")
    labels: tuple[str, ...] = field(name="labels")
    prompt: str = field(name="prompt", default="")
    trials: tuple[ExplainerTrial, ...] = field(name="trials", default=())


class CellPlan(NamedTuple):
    """A cell without its trials, and all that it takes to run it."""

    cell: Cell
    model_config: StudyModelConfig
    prompt: PromptConfig
    split: DataSplit


class NamedStudy(NamedTuple):
    """The id is a hash of the settings and the examples."""

    id: str
    settings: Study


class CellStore(Protocol):
    """Where finished cells are kept, each under a hash of all that went into it."""

    def find_cell(self, key: str) -> Cell | None: ...

    def save_cell(self, study: NamedStudy, place: int, key: str, cell: Cell) -> None:
        """Once this returns, the cell survives a kill."""


def plan_cells(study: Study) -> list[CellPlan]:
    """Every cell. What is wrong with the data or the prompts shows here, before any work."""
    for name in study.explainers:
        EXPLAINERS.require_name(name)
    plans = []
    for task in study.tasks:
        data = read_examples(Path(task.data_path))
        splitter = DatasetSplitter(task.name, data, study.test_example_count)
        learners = {learner.label: learner for learner in study.models}
        if unknown := set(task.models) - learners.keys():
            raise BadInput(f"{task.name} names {min(unknown)}, which is not among the models.")
        for learner in map(learners.__getitem__, dict.fromkeys(task.models or learners)):
            prompt, seeds = resolve_prompt_config(task, data, learner), learner.seeds or study.seeds
            for size in study.list_training_sizes(task, learner):
                for seed in dict.fromkeys(
                    seeds if size <= (study.max_multi_seed_size or size) else seeds[:1]
                ):
                    cell = Cell(task.name, learner.label, learner.kind, size, seed, data.labels)
                    split = splitter.build_split(size, seed, learner.uses_prompt_search)
                    plans.append(CellPlan(cell, learner, prompt, split))
    return plans
