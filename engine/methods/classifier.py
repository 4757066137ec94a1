"""What the two classifier methods share: training on the bases' responses, a step at a time."""

from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from typing import ClassVar

lazy import numpy as np

from voirdire.engine.classifiers.inputs import get_baseline_token_id
from voirdire.engine.classifiers.training import RECIPES, TaskLabels, TextGroups
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.progress import ProgressGenerator
from voirdire.engine.methods.method import BaseScores, Measure, Method, Sample, truncate_response
lazy from voirdire.engine.explain.pooled_encoder_target import PooledEncoderTarget
lazy from voirdire.engine.explain.transformer_target import TransformerTarget

# Responses kept from training, to try the explainers on: half a minute's work on two cores.
HELD_OUT_COUNT = 24
# They are at most one in so many of a base's.
HELD_OUT_DIVISOR = 4


class ClassifierMethod(Method):
    needs_training = True
    version = 2
    max_transcript_responses = 1500
    # Whether the fillers' responses are trained on too.
    uses_references: ClassVar[bool] = False

    def unavailable(self) -> str:
        if len(self.lineup.bases) < 2 and not (self.uses_references and self.lineup.references):
            return "a classifier needs at least two bases to tell apart"
        if not self.lineup.prepared_prompts:
            return "no suspect answered an ordinary query"
        encoder = self.lineup.encoder
        try:
            encoder.checkpoint.fetch_download_size()
            encoder.validate()
            if self.lineup.case.recipe == "prompt" and encoder.head_type != "MaskedLM":
                return f"the prompt recipe needs a masked model, and {encoder.name} is not one"
        except VoirdireError as error:
            return str(error)
        return ""

    def train(self) -> ProgressGenerator[None]:
        documents = yield from self.lineup.collect_training_texts(self.uses_references)
        groups = [[truncate_response(text) for text in texts] for texts in documents]
        self._held_out_texts = list(map(_select_held_out, groups[: len(self.lineup.bases)]))
        pairs = zip_longest(groups, self._held_out_texts, fillvalue=list[str]())
        yield from self.fit_classifiers(
            [[text for text in own if text not in held] for own, held in pairs]
        )

    def fit_classifiers(self, groups: TextGroups) -> ProgressGenerator[None]:
        """`groups` has each base's texts, in the lineup's order, then any fillers'."""
        recipe = RECIPES[self.lineup.case.recipe]
        self._group_count = len(groups)
        self._classifiers = yield from recipe(
            self.lineup.encoder, groups, self.build_task_labels(len(groups))
        )

    def measure(self, samples: Sequence[Sample]) -> list[Measure]:
        logits = self._classifiers.compute_logits(
            [truncate_response(sample.response) for sample in samples]
        )
        return [Measure(self.convert_logits(row)) for row in logits]

    def build_target(
        self, sample: Sample, base: int, rival: int | None, unit: str
    ) -> TransformerTarget:
        """The log-odds of the base against all others, or against the rival alone."""
        task, own, other = self.get_task_classes(base, rival)
        subject = self._build_task_target(task, sample.response, unit)
        subject.target_class, subject.contrast_class, subject.target = (
            own,
            other,
            self.format_target(base, other),
        )
        return subject

    def iter_held_out_targets(self) -> Iterator[tuple[TransformerTarget, int]]:
        """Responses that it was not trained on, taking bases and tasks in turn, with classes."""
        tasks, rows = (
            self.build_task_labels(self._group_count),
            enumerate(zip(*self._held_out_texts, strict=False)),
        )
        examples = (
            (self._build_task_target(n % len(tasks), text, "word"), tasks[n % len(tasks)][base])
            for n, texts in rows
            for base, text in enumerate(texts)
        )
        return islice(examples, HELD_OUT_COUNT)

    def _build_task_target(self, task: int, text: str, unit: str) -> TransformerTarget:
        absent = get_baseline_token_id(self.lineup.encoder.tokenizer)
        head, given = self._classifiers.prepare_input(task, truncate_response(text))
        kind = PooledEncoderTarget if head.position is None else TransformerTarget
        return kind(head, given, text, unit, absent)

    def get_task_classes(self, base: int, rival: int | None) -> tuple[int, int, int | None]:
        """The task that speaks for a base, the base's class in it, and the rival's, if any."""
        raise NotImplementedError

    def build_task_labels(self, groups: int) -> TaskLabels:
        raise NotImplementedError

    def convert_logits(self, logits: np.ndarray) -> BaseScores:
        """One response's values, from its logits by task and class."""
        raise NotImplementedError


def _select_held_out(texts: Sequence[str]) -> list[str]:
    distinct = list(dict.fromkeys(filter(str.strip, reversed(texts))))
    return distinct[: min(HELD_OUT_COUNT // 2, len(distinct) // HELD_OUT_DIVISOR)]
