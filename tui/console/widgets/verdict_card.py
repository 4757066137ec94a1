"""The verdict, the ladder, and each base's estimate moving against the bar that strangers reach."""

from itertools import groupby

from textual.content import Content
from textual.reactive import reactive
from textual.widget import Widget

from voirdire.engine.analysis.state import CaseState, SuspectState
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import Finding, Verdict
from voirdire.tui.console.display_names import shorten_model_names
from voirdire.tui.console.theme import MATCH_COLOUR, VERDICT_STYLES, get_series_colour
from voirdire.tui.console.widgets.score_table import truncate_name
from voirdire.tui.formatting import format_finding, format_score

ANIMATION_SECONDS = 0.35
# Cells for the estimate and the words after the gauge, with the longest words and without.
WIDE_LABEL_WIDTH, NARROW_LABEL_WIDTH = 34, 25
# The interval's ends, the estimate and the bar.
GaugeValues = tuple[float, ...]
INITIAL_GAUGE_VALUES: GaugeValues = (0.0, 1.0, 0.5, 0.5)


class VerdictCard(Widget):
    animation_progress = reactive(1.0)

    def __init__(self) -> None:
        super().__init__()
        self._start_values: dict[str, GaugeValues] = {}
        self._target_values: dict[str, GaugeValues] = {}
        self._findings: list[Finding] = []
        self._displayed_data: tuple[CaseState, Verdict, Content] | None = None

    def show_verdict(
        self, state: CaseState, dossier: SuspectState, words: Content, rows: int
    ) -> None:
        """`words` go below at most so many `rows` of findings."""
        verdict = dossier.verdict
        sound = [
            w
            for w in dossier.evidence_events.values()
            if not (w.invalid_reason or dossier.model_change)
        ]
        findings = [*weighed.findings for weighed in sound]
        if len(findings) > rows:  # otherwise each base keeps its row, and only its marks move
            findings = sorted(findings, key=lambda f: verdict.ranking.index(f.base))[:rows]
        marks: dict[str, GaugeValues] = {f.base: (*f.interval, f.estimate, f.bar) for f in findings}
        if marks != self._target_values:
            self._start_values, self._target_values, self.animation_progress = (
                {b: self._interpolate_gauge(b) for b in self._target_values},
                marks,
                0.0,
            )
            self.animate("animation_progress", 1.0, duration=ANIMATION_SECONDS, easing="out_cubic")
        self.border_title = _render_title(state, dossier)
        self.border_subtitle = "┆ strangers reach this far" if findings else ""
        self.set_class(verdict.outcome == "match", "-match")
        if (findings, (state, verdict, words)) != (self._findings, self._displayed_data):
            self._findings, self._displayed_data = findings, (state, verdict, words)
            self.refresh()

    def render(self) -> Content:
        if not self._displayed_data:
            return Content()
        state, verdict, words = self._displayed_data
        names = {f.base: shorten_model_names(state.case, f.base) for f in self._findings}
        width = min(max(map(len, names.values()), default=0) + 2, self.size.width // 4)
        rows = [
            self._render_finding_row(
                state, verdict, f, truncate_name(names[f.base], width).plain.ljust(width)
            )
            for f in self._findings
        ]
        gap = [Content()] * (self.size.height > len(rows) + 4)
        ladder = _render_identification_levels(state, verdict).truncate(
            self.size.width, ellipsis=True
        )
        return Content("\n").join([ladder, *gap * bool(rows), *rows, *gap, words])

    def _interpolate_gauge(self, base: str) -> GaugeValues:
        pairs = zip(
            self._start_values.get(base, INITIAL_GAUGE_VALUES),
            self._target_values[base],
            strict=True,
        )
        return tuple(old + (new - old) * self.animation_progress for old, new in pairs)

    def _render_finding_row(
        self, state: CaseState, verdict: Verdict, finding: Finding, name: str
    ) -> Content:
        own = get_series_colour(state.bases.index(finding.base))
        if not finding.is_tested:
            return Content.assemble((name, own), ("not tested", "dim"))
        matched, wide = verdict.base in (finding.base, finding.group), self.size.width > 80
        style = f"bold {MATCH_COLOUR}" if matched else f"{own} 55%" if finding.cleared else own
        width = max(
            2, self.size.width - len(name) - (WIDE_LABEL_WIDTH if wide else NARROW_LABEL_WIDTH)
        )
        low, high, estimate, bar = (
            round(min(1.0, max(0.0, value)) * (width - 1))
            for value in self._interpolate_gauge(finding.base)
        )
        gauge = (
            ("●", style) if n == estimate
            else ("┆", "bold") if n == bar
            else ("━", style) if low <= n <= high
            else ("·", "$foreground 25%")
            for n in range(width)
        )  # fmt: skip
        standing = (
            format_finding(finding) if wide else format_finding(finding).removeprefix("evidence ")
        )
        if any(f.base == verdict.base and finding.base in f.ancestors for f in self._findings):
            standing = "its ancestor"
        words = f" {format_score(finding.estimate):>5}  {standing}"
        words_style = style if matched else "dim" if finding.cleared else ""
        runs = ((mark * len(list(run)), look) for (mark, look), run in groupby(gauge))
        return Content.assemble((name, style if matched else own), *runs, (words, words_style))


def _render_title(state: CaseState, dossier: SuspectState) -> Content:
    verdict = dossier.verdict
    if not dossier.budget_used and not dossier.last_error:
        return Content("Verdict")
    if not (verdict.is_final or dossier.last_error):
        return Content.styled("interrogating", "italic $foreground")
    base = f" {shorten_model_names(state.case, verdict.base)}" if verdict.base else ""
    style = VERDICT_STYLES[verdict.outcome] or "bold"
    return Content.styled(f" {verdict.outcome.upper()}{base} ", f"$foreground {style} reverse")


def _render_identification_levels(state: CaseState, verdict: Verdict) -> Content:
    base = verdict.base and shorten_model_names(state.case, verdict.base)
    rungs = {"tokenizer": verdict.tokenizer, "family": verdict.family, "base": base}
    return Content("   ").join(
        Content.assemble(
            (f"{rung} ", "dim"),
            f"✓ {escape_control_characters(found)}"
            if found and found != "unknown"
            else (found or "?", "dim"),
        )
        for rung, found in rungs.items()
    )
