"""Draw training, selection and test examples. No first text, such as a premise, is in two."""

import random
from collections import defaultdict
from itertools import zip_longest
from typing import NamedTuple

from voirdire.engine.core.errors import BadInput
from voirdire.engine.study.data import Dataset, Example, normalize_example_text

MAX_VALIDATION_EXAMPLES = 64


class DataSplit(NamedTuple):
    training: list[Example]
    validation: list[Example]
    test: list[Example]


class DatasetSplitter:
    """Every cell of a task has the same test examples, so that cells compare in pairs."""

    def __init__(self, name: str, data: Dataset, test_examples: int) -> None:
        self._name, self._labels = name, set(data.labels)
        shuffled = random.Random(0).sample(data.examples, len(data.examples))
        shuffled.sort(key=lambda example: not example.rationale)
        classes = _group_by_label(shuffled)
        if len(classes[rarest := min(classes, key=lambda label: len(classes[label]))]) < 2:
            raise BadInput(f"Only one example of {name} is labelled {rarest!r}. Is it a slip?")
        # At most half of each class, so that something is left to train on.
        halves = [example for own in classes.values() for example in own[: len(own) // 2]]
        self._test = _interleave_classes(halves)[:test_examples]
        self._pool = _exclude_overlapping(shuffled, self._test)

    def build_split(self, size: int, seed: int, needs_validation: bool) -> DataSplit:
        order = _interleave_classes(random.Random(seed).sample(self._pool, len(self._pool)))
        training = order[:size]
        selection = (
            _exclude_overlapping(order[size:], training)[: min(size, MAX_VALIDATION_EXAMPLES)]
            if needs_validation
            else []
        )
        if len(training) < size or (needs_validation and not selection):
            raise BadInput(
                f"{self._name} has {len(order):,} examples besides its {len(self._test)} for "
                f"testing: too few to train on {size:,}{' and choose a prompt' * needs_validation}."
            )
        if missing := self._labels - {example.label for example in training}:
            raise BadInput(f"{size} examples of {self._name} hold none labelled {min(missing)}.")
        return DataSplit(training, selection, self._test)


def _group_by_label(examples: list[Example]) -> dict[str, list[Example]]:
    classes = defaultdict(list)
    for example in examples:
        classes[example.label].append(example)
    return dict(sorted(classes.items()))


def _interleave_classes(examples: list[Example]) -> list[Example]:
    """One of each class in turn, so that any start is balanced."""
    rounds = zip_longest(*_group_by_label(examples).values())
    return [example for row in rounds for example in row if example]


def _exclude_overlapping(examples: list[Example], others: list[Example]) -> list[Example]:
    taken = {normalize_example_text(other.texts[0]) for other in others}
    return [
        example for example in examples if normalize_example_text(example.texts[0]) not in taken
    ]
