"""A study's figures as tables and lines, for the command line, the console and the page alike."""

from itertools import product

from voirdire.engine.records import RANDOM_BASELINE, ConfidenceInterval, PlotLine, build_plot_line
from voirdire.engine.study.results import ResultRow, StudyResults
from voirdire.engine.study.schema import Study

Table = list[list[str]]
METRIC_DESCRIPTIONS = {
    "plausibility": "Plausibility is average precision against the rationale; higher is better.",
    "faithfulness": "Faithfulness is the area under F1 as top words are masked; lower is better.",
}
NEAR_CHANCE_NOTE = (
    "† marks a model that does not clearly beat chance, so that its figures say little."
)
INTERVAL_NOTE = "Brackets hold 95% bootstrap intervals, over test examples and seeds."


def list_metrics(results: StudyResults) -> list[str]:
    """Plausibility needs rationales."""
    return [name for name in METRIC_DESCRIPTIONS if any(getattr(row, name) for row in results.rows)]


def build_results_table(results: StudyResults) -> Table:
    names = list_metrics(results)
    return [["task", "model", "size", "seeds", "F1", "explainer", *names]] + [
        [
            r.task,
            r.model,
            str(r.training_size),
            str(r.seed_count),
            format_f1(r),
            r.explainer,
            *_format_metrics(r, names),
        ]
        for r in results.rows
    ]


def format_f1(row: ResultRow) -> str:
    return f"{row.f1:.2f}" + "†" * (not row.beats_chance)


def list_notes(results: StudyResults) -> list[str]:
    marked = not all(row.beats_chance for row in results.rows)
    return [
        *(METRIC_DESCRIPTIONS[name] for name in list_metrics(results)),
        INTERVAL_NOTE,
        *[NEAR_CHANCE_NOTE] * marked,
    ]


def find_best_rows(results: StudyResults) -> set[tuple[ResultRow, str]]:
    """For each task and measure, the best explainer on a model that beats chance."""
    rows = [row for row in results.rows if row.beats_chance and row.explainer != RANDOM_BASELINE]
    found = set()
    for task, measure in product({row.task for row in rows}, METRIC_DESCRIPTIONS):
        values = {r: f.value for r in rows if r.task == task and (f := getattr(r, measure))}
        choose = max if measure == "plausibility" else min
        found |= {(choose(values, key=values.__getitem__), measure)} if values else set()
    return found


def build_plan_table(study: Study) -> Table:
    """What a study will run, from its settings alone."""
    rows = [["task", "model", "sizes", "seeds", "explainers"]]
    for task, learner in product(study.tasks, study.models):
        if not task.models or learner.label in task.models:
            sizes = study.list_training_sizes(task, learner)
            seeds = str(len(learner.seeds or study.seeds))
            explainers = ", ".join(study.explainers)
            rows.append([task.name, learner.label, ", ".join(map(str, sizes)), seeds, explainers])
    return rows


def build_differences_table(results: StudyResults) -> Table:
    names = list_metrics(results)
    return [["task", "among", "difference", *names]] + [
        [d.task, d.group, f"{d.first} - {d.second}", *_format_metrics(d, names)]
        for d in results.differences
    ]


def build_masking_curves(rows: list[ResultRow]) -> dict[str, PlotLine]:
    """Figure 5 of the paper: each explainer's F1 against the share masked."""
    return {row.explainer: build_plot_line(row.f1_curve) for row in rows}


def build_size_curves(
    results: StudyResults, task: str, explainer: str, measure: str
) -> tuple[list[int], dict[str, PlotLine]]:
    """Figures 6 and 7: the sizes, and a line for each model and for the floor."""
    rows = [row for row in results.rows if row.task == task and getattr(row, measure)]
    sizes = sorted({row.training_size for row in rows})
    lines: dict[str, PlotLine] = {}
    floor: dict[float, list[float]] = {}
    for row in rows:
        along, value = (
            sizes.index(row.training_size) / max(1, len(sizes) - 1),
            getattr(row, measure).value,
        )
        if row.explainer == explainer:
            lines.setdefault(row.model, []).append((along, value))
        if row.explainer == RANDOM_BASELINE:
            floor.setdefault(along, []).append(value)
    means = [(along, sum(values) / len(values)) for along, values in sorted(floor.items())]
    return sizes, lines | ({RANDOM_BASELINE: means} if means else {})


def _format_metrics(record: object, names: list[str]) -> list[str]:
    found: list[ConfidenceInterval | None] = [getattr(record, name) for name in names]
    return [str(figure or "-") for figure in found]
