"""A study's figures: each with its interval, and the differences that answer its questions."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from msgspec import field

from voirdire.engine.explain import metrics
from voirdire.engine.records import RANDOM_BASELINE, ConfidenceInterval, Record
from voirdire.engine.study.grid import Cell

METHOD_FAMILIES = dict.fromkeys(("manual", "bitfit", "bff"), "prompt-based")


class ResultRow(Record, frozen=True, omit_defaults=False):
    """One explainer on one model at one size, over its seeds. `f1_curve` is F1 by tenths masked.

    A model `beats_chance` if the 95% interval of its F1 lies above that of guessing.
    """

    task: str = field(name="task")
    model: str = field(name="model")
    training_size: int = field(name="size")
    explainer: str = field(name="explainer")
    seed_count: int = field(name="seeds")
    example_count: int = field(name="examples")
    f1: float = field(name="f1")
    beats_chance: bool = field(name="beats_chance")
    plausibility: ConfidenceInterval | None = field(name="plausibility")
    faithfulness: ConfidenceInterval = field(name="faithfulness")
    f1_curve: tuple[float, ...] = field(name="curve")


class PairedDifference(Record, frozen=True, omit_defaults=False):
    """`first` less `second`, on the same examples."""

    task: str = field(name="task")
    group: str = field(name="among")
    first: str = field(name="first")
    second: str = field(name="second")
    plausibility: ConfidenceInterval | None = field(name="plausibility")
    faithfulness: ConfidenceInterval = field(name="faithfulness")


class _Measurement(NamedTuple):
    """`draws` has plausibility, which may be NaN, and faithfulness."""

    row: ResultRow
    family: str
    draws: np.ndarray


class StudyResults:
    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cell_groups: defaultdict[tuple[str, str, int], list[Cell]] = defaultdict(list)
        for cell in cells:
            self.cell_groups[cell.task, cell.model, cell.training_size].append(cell)
        self.explainers = list(cells[0].trials[0].masked_predictions) if cells else []
        measured = [
            _measure_explainer(seeds, e)
            for seeds in self.cell_groups.values()
            for e in self.explainers
        ]
        self.rows = [found.row for found in measured]
        self.differences = [
            difference
            for task in dict.fromkeys(row.task for row in self.rows)
            for difference in _compute_differences(
                task, [m for m in measured if m.row.task == task]
            )
        ]

    def get_group_rows(self, group: tuple[str, str, int]) -> list[ResultRow]:
        return [row for row in self.rows if (row.task, row.model, row.training_size) == group]


def _measure_explainer(seeds: list[Cell], explainer: str) -> _Measurement:
    plausible = [metrics.bootstrap_plausibility(cell.trials, explainer) for cell in seeds]
    faithful = metrics.aggregate_seeds(
        [metrics.bootstrap_faithfulness(cell.trials, explainer) for cell in seeds]
    )
    known = [draws for draws in plausible if draws is not None]
    draws = np.array([metrics.aggregate_seeds(known) if known else faithful * np.nan, faithful])
    curves, first = (
        [metrics.bootstrap_f1_curves(cell.trials, explainer) for cell in seeds],
        seeds[0],
    )
    curve = tuple(np.mean([own[0] for own in curves], 0).tolist())
    f1 = metrics.compute_interval(metrics.aggregate_seeds([own[:, 0] for own in curves]))
    facts = first.task, first.model, first.training_size, explainer, len(seeds), len(first.trials)
    row = ResultRow(
        *facts, curve[0], f1.low > 1 / len(first.labels), *_compute_intervals(draws), curve
    )
    return _Measurement(row, METHOD_FAMILIES.get(first.kind, first.kind), draws)


def _compute_differences(task: str, measured: list[_Measurement]) -> list[PairedDifference]:
    """Prompt-based against fine-tuned at each size, then the explainers within each family."""
    by_size: defaultdict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
    by_explainer: defaultdict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    for row, family, draws in measured:
        by_explainer[family, row.explainer].append(draws)
        if row.explainer != RANDOM_BASELINE:
            by_size[row.training_size, family].append(draws)

    def build_difference(
        among: str, names: Sequence[str], *sides: list[np.ndarray]
    ) -> PairedDifference:
        gap = np.mean(sides[0], 0) - np.mean(sides[1], 0)
        return PairedDifference(task, among, names[0], names[1], *_compute_intervals(gap))

    found, pair = [], ("prompt-based", "fine-tuned")
    for size in sorted({size for size, _ in by_size}):
        if all((size, family) in by_size for family in pair):
            found.append(build_difference(f"size {size}", pair, *(by_size[size, f] for f in pair)))
    for (family, a), (other, b) in combinations(by_explainer, 2):
        if family == other:
            names = (a, b) if b == RANDOM_BASELINE else (b, a)
            found.append(
                build_difference(family, names, *(by_explainer[family, name] for name in names))
            )
    return found


def _compute_intervals(draws: np.ndarray) -> tuple[ConfidenceInterval | None, ConfidenceInterval]:
    plausible, faithful = draws
    return None if np.isnan(plausible[0]) else metrics.compute_interval(
        plausible
    ), metrics.compute_interval(faithful)
