"""Bring each passive method's column up to date with a suspect's responses."""

from collections.abc import Iterator

from voirdire.engine.analysis.attributions import list_explainers
from voirdire.engine.analysis.response_filter import ResponseFilter
from voirdire.engine.analysis.state import SuspectState
from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.case.schema import is_evidence
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import (
    AttributionEvent,
    FaithfulnessEvent,
    MethodInfo,
    Progress,
    ProgressCallback,
    ScoreEvent,
    ScoresInvalidatedEvent,
)
from voirdire.engine.core.registry import EXPLAINERS, METHODS
from voirdire.engine.explain.subject import iter_attributions
from voirdire.engine.methods.classifier import HELD_OUT_COUNT, ClassifierMethod
from voirdire.engine.methods.method import Measure, Method, Sample, ScoreTotals
from voirdire.engine.records import ExplainerTrial, ExplainRequest
lazy from voirdire.engine.explain.explainer_evaluation import run_trial

# A long log is scored in commits of this size, so that a kill loses little.
COMMIT_BATCH_SIZE = 512


class MethodRunner:
    def __init__(self, lineup: CandidateSet, report: ProgressCallback) -> None:
        self._bases, self._report = [base.name for base in lineup.bases], report
        names = (name for name in lineup.case.methods if not is_evidence(name))
        methods: dict[str, Method] = {name: METHODS.load(name)(lineup) for name in names}
        self.method_infos = tuple(
            MethodInfo(
                name,
                m.meaning,
                m.lower_is_closer,
                m.unavailable(),
                m.score_range,
                sample_size=m.get_sample_size(),
            )
            for name, m in methods.items()
        )
        self.methods = {
            c.method: methods[c.method] for c in self.method_infos if not c.unavailable_reason
        }
        self._training_steps = {
            name: method.train() for name, method in self.methods.items() if method.needs_training
        }
        # For each suspect and method: how many usable answers it has seen, and their totals.
        self._running_totals: dict[tuple[str, str], tuple[int, ScoreTotals]] = {}
        # Measures of withdrawn scores that still hold, by method and exchange.
        self._reusable_measures: dict[tuple[str, int], Measure] = {}
        self.runs_bases = any(method.runs_bases for method in self.methods.values())

    def run_training_step(self) -> bool:
        """Take one short step of training. False means that none was left."""
        for name, steps in self._training_steps.items():
            try:
                progress = next(steps, None)
            except BaseException:
                self._training_steps[name] = self.methods[
                    name
                ].train()  # so that it can be tried again
                raise
            self._report(progress) if progress else self._training_steps.pop(name)
            return True
        return False

    def iter_attribution_events(
        self, request: ExplainRequest, sample: Sample
    ) -> Iterator[AttributionEvent | None]:
        """Drafts, then the final attribution. None marks a step spent waiting on training."""
        yield from self._wait_for_training(request.method)
        method = self.methods[request.method]
        rival = self._bases.index(request.contrast_base) if request.contrast_base else None
        subject = method.build_target(sample, self._bases.index(request.base), rival, request.unit)
        for attribution in iter_attributions(subject, request.explainer):
            yield AttributionEvent(request, method.version, attribution)

    def iter_faithfulness_events(self, name: str) -> Iterator[FaithfulnessEvent | None]:
        """The same, for the trials of each explainer on the bases' held-out responses."""
        if not isinstance(method := self.methods.get(name), ClassifierMethod):
            raise BadInput(f"This session has no {name} classifier.")
        yield from self._wait_for_training(name)
        chosen = {key: EXPLAINERS.load(key) for key in list_explainers(MethodInfo(name))}
        trials = list[ExplainerTrial]()
        for subject, label in method.iter_held_out_targets():
            self._report(Progress("Trying the explainers", len(trials), HELD_OUT_COUNT))
            trials.append(run_trial(subject, label, chosen))
            yield FaithfulnessEvent(name, tuple(trials), is_final=False)
        if not trials:
            raise BadInput("A base has given too little text on which to try the explainers.")
        yield FaithfulnessEvent(name, tuple(trials))

    def invalidate_stale_scores(
        self, suspect: str, dossier: SuspectState, answers: ResponseFilter
    ) -> list[ScoresInvalidatedEvent]:
        """For scores by another version of their method, or of responses that are no evidence."""
        usable, events = {exchange.number for exchange in answers.usable_exchanges}, []
        for name, method in self.methods.items():
            self._running_totals.pop((suspect, name), None)
            history = dossier.score_events[name]
            sound = [s for s in history if s.version == method.version and s.number in usable]
            if len(sound) < len(history):
                events.append(ScoresInvalidatedEvent(suspect, name))
                self._reusable_measures |= {
                    (name, s.number): Measure(s.response_scores, s.token_logprobs) for s in sound
                }
        return events

    def score_new_responses(
        self, suspect: str, dossier: SuspectState, answers: ResponseFilter, run_bases: bool
    ) -> Iterator[list[ScoreEvent]]:
        """Each method's events for the responses that it has not yet seen."""
        for name, method in self.methods.items():
            if name in self._training_steps or (method.runs_bases and not run_bases):
                continue
            history = dossier.score_events[name]
            # Put back only on success: after a failure, what is stored is the truth.
            seen, totals = self._running_totals.pop(
                (suspect, name), (0, ScoreTotals(len(self._bases)))
            )
            for scored in () if seen else history:
                totals.add_scores(scored.response_scores)
            fresh = [
                (exchange.number, sample)
                for exchange in answers.usable_exchanges[seen:]
                if method.accepts_sample(sample := answers.build_sample(exchange))
            ]
            if (size := method.get_sample_size()) and len(fresh) > size:
                fresh = [fresh[n * len(fresh) // size] for n in range(size)]
            fresh = fresh[0 if seen else len(history) :]
            for start in range(0, len(fresh), COMMIT_BATCH_SIZE):
                if start:
                    self._report(Progress(f"Scoring {suspect} by {name}", start, len(fresh)))
                samples = dict(fresh[start : start + COMMIT_BATCH_SIZE])
                yield list(self._build_score_events(suspect, name, samples, totals))
            self._running_totals[suspect, name] = len(answers.usable_exchanges), totals

    def _build_score_events(
        self, suspect: str, name: str, samples: dict[int, Sample], totals: ScoreTotals
    ) -> Iterator[ScoreEvent]:
        method = self.methods[name]
        new = {
            number: s
            for number, s in samples.items()
            if (name, number) not in self._reusable_measures
        }
        measures = dict(zip(new, method.measure(list(new.values())) if new else (), strict=True))
        for number in samples:
            values, tokens = measures.get(number) or self._reusable_measures.pop((name, number))
            totals.add_scores(values)
            scores = method.aggregate_scores(totals)
            index, tied = method.predict_base(scores), method.is_tied(scores)
            pick = None if index is None or tied else self._bases[index]
            yield ScoreEvent(
                number, suspect, name, method.version, values, scores, pick, tokens, tied
            )

    def _wait_for_training(self, name: str) -> Iterator[None]:
        while name in self._training_steps:
            self.run_training_step()
            yield None
