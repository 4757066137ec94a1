"""One study's figures: the paper's Table 2, and its Figures 5 to 7 for the cell at the cursor."""

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.widgets import Static

from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.study import tables
from voirdire.engine.study.grid import Cell
from voirdire.engine.study.results import ResultRow, StudyResults
from voirdire.engine.study.schema import Study
from voirdire.tui.console.widgets.intervals import IntervalPlot
from voirdire.tui.console.widgets.plot import Plot, render_plot_legend
from voirdire.tui.console.widgets.table import TextTable

FIXED_COLUMNS = ("task", "model", "size", "F1")
EXPLAINER_ABBREVIATIONS = {
    "attention": "attn",
    "shapley": "shap",
    "captum-shapley": "shap",
    "random": "rand",
}
MAX_NAME_LENGTH = 18


class StudyView(Vertical):
    def __init__(self) -> None:
        super().__init__()
        self.results = StudyResults([])
        self._columns: list[tuple[str, str]] = []
        self._best_rows: set[tuple[ResultRow, str]] = set()

    def compose(self) -> ComposeResult:
        yield TextTable(
            classes="pane", fixed_columns=len(FIXED_COLUMNS), header_height=2, cell_padding=0
        )
        yield Static(id="notes")
        yield IntervalPlot()
        with Horizontal():
            yield from (Plot("") for _ in range(3))
        yield Static(id="key")

    def show_plan(self, title: str, study: Study, words: str) -> None:
        """Before there are figures."""
        self.results, table = StudyResults([]), self.query_one(TextTable)
        header, *rows = tables.build_plan_table(study)
        table.border_title, table.border_subtitle = Content(escape_control_characters(title)), ""
        table.fixed_columns = 0
        table.show_rows(
            [[f"\n{name}  " for name in header], *([f"{c}  " for c in r] for r in rows)]
        )
        self.query_one("#notes", Static).update(Content(words))
        self.add_class("-planned")

    def show_results(self, title: str, results: StudyResults) -> None:
        self.results, self._best_rows, table = (
            results,
            tables.find_best_rows(results),
            self.query_one(TextTable),
        )
        self.remove_class("-planned")
        table.fixed_columns = len(FIXED_COLUMNS)
        self._columns = [(m, e) for m in tables.list_metrics(results) for e in results.explainers]
        header = [f"\n{fact} " for fact in FIXED_COLUMNS] + [
            f"{f'{m[:5]}.' if e == results.explainers[0] else ''}\n"
            f"{EXPLAINER_ABBREVIATIONS.get(e, e)} "
            for m, e in self._columns
        ]
        table.border_title = Content(escape_control_characters(title))
        table.border_subtitle = "* best · † near chance · enter opens the examples"
        table.show_rows(
            [
                header,
                *(
                    self._build_row_cells(results.get_group_rows(group))
                    for group in results.cell_groups
                ),
            ]
        )
        self.on_data_table_cell_highlighted()

    @property
    def selection(self) -> tuple[list[Cell], str, str]:
        """The seeds of the row at the cursor, and its column's measure and explainer."""
        row, column = self.query_one(TextTable).cursor_coordinate
        return list(self.results.cell_groups.values())[row], *self._columns[
            max(0, column - len(FIXED_COLUMNS))
        ]

    def on_data_table_cell_highlighted(self) -> None:
        if not self.results.rows:
            return
        (cell, *_), measure, explainer = self.selection
        rows = self.results.get_group_rows((cell.task, cell.model, cell.training_size))
        row = rows[self.results.explainers.index(explainer)]
        basis = f"{row.example_count} examples, {row.seed_count} seed{'s' * (row.seed_count > 1)}"
        figures = {own.explainer: getattr(own, measure) for own in rows}
        self.query_one(IntervalPlot).show_intervals(
            f"{measure} of {cell.model}, 0 to 1: {basis}", figures
        )
        note = tables.METRIC_DESCRIPTIONS[measure] if row.beats_chance else tables.NEAR_CHANCE_NOTE
        self.query_one("#notes", Static).update(Content(note))
        masking, *others = self.query(Plot)
        masking.show_lines(
            "F1 when masked", "0 to 100%", tables.build_masking_curves(rows).values()
        )
        for plot, name in zip(others, tables.METRIC_DESCRIPTIONS, strict=True):
            sizes, lines = tables.build_size_curves(self.results, cell.task, explainer, name)
            plot.display = len(sizes) > 1
            plot.show_lines(
                f"{name}: {explainer}", f"size {', '.join(map(str, sizes))}", lines.values()
            )
        keys = render_plot_legend("Masked:", self.results.explainers)
        self.query_one("#key", Static).update(
            keys + "\n" + render_plot_legend("By size:", lines) if plot.display else keys
        )

    def _build_row_cells(self, rows: list[ResultRow]) -> list[str]:
        first, own = rows[0], {row.explainer: row for row in rows}
        figures = ((getattr(own[e], m), (own[e], m) in self._best_rows) for m, e in self._columns)
        names = (name[:MAX_NAME_LENGTH] for name in (first.task, first.model))
        values = (f"{figure.value:.2f}{'*' * best}" if figure else "-" for figure, best in figures)
        return [
            f"{cell} " for cell in (*names, first.training_size, tables.format_f1(first), *values)
        ]
