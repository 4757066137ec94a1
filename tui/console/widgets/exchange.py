"""One exchange in full: the suspect's response beside each base's."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content

from voirdire.engine.analysis.attributions import EXACT_EXPLAINER, get_stored_attribution
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.events import Exchange
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import Attribution, ExplainRequest
from voirdire.tui.attribution_colours import render_attribution
from voirdire.tui.console.display_names import shorten_model_names
from voirdire.tui.console.theme import get_series_colour
from voirdire.tui.console.widgets.caption import Caption
from voirdire.tui.console.widgets.transcript import format_query_outcome

MAX_DISPLAYED_CHARACTERS = 2000


class ExchangeView(VerticalScroll):
    BORDER_TITLE = "4 Exchange"

    def compose(self) -> ComposeResult:
        yield Caption()

    def show_exchange(
        self, state: CaseState, exchange: Exchange | None, placeholder: Content
    ) -> None:
        gap = "\n\n" if self.size.height > 14 else "\n"
        look = self.app.current_theme.dark, not self.app.no_color
        content = (
            Content(gap).join(_render_sections(state, exchange, look)) if exchange else placeholder
        )
        self.query_one(Caption).set_text(content)


def _get_evidence_attribution(state: CaseState, exchange: Exchange) -> Attribution | None:
    """Each token's part in the evidence on the base that ranks first, if it has any."""
    dossier = state.suspect_states[exchange.model]
    if not (kind := dossier.find_contributing_method(exchange.number)):
        return None
    base = dossier.verdict.ranking[0]
    return get_stored_attribution(
        state, ExplainRequest(exchange.model, exchange.number, kind, base, EXACT_EXPLAINER)
    )


def _render_sections(
    state: CaseState, exchange: Exchange, look: tuple[bool, bool]
) -> list[Content]:
    query, response, coloured = (
        exchange.query,
        exchange.response,
        _get_evidence_attribution(state, exchange),
    )
    suspect = shorten_model_names(state.case, exchange.model)
    parts = [_render_section(*turn) for turn in query.context]
    parts += [
        _render_section("query", query.prompt),
        _render_section(suspect, response.text, "$foreground"),
    ]
    if coloured:
        name = (suspect, "bold")
        key = f"Orange is for {shorten_model_names(state.case, coloured.target)}, and blue against."
        key = key if look[1] else key.replace("Orange", "Bold").replace("blue", "underline")
        text = Content.from_rich_text(render_attribution(coloured, *look))
        parts[-1:] = [Content.assemble(name, ("▸", "dim"), text), Content.styled(key, "dim")]
    if response.withheld:
        parts[-1] = _render_section(suspect, f"(no answer: {response.withheld})", "$text-error")
    if query.known_answers:
        parts += [_render_section(*answer) for answer in query.known_answers]
    elif query.expected:
        parts.append(_render_section("expected", query.expected))
    else:
        answers = state.base_responses.get(query.text, {})
        parts += [
            _render_section(
                shorten_model_names(state.case, base), answers[base], get_series_colour(n)
            )
            for n, base in enumerate(state.bases)
            if base in answers
        ]
    if response.reasoning:
        parts.append(_render_section("reasoning", response.reasoning))
    if response.uncontrolled:
        parts.append(_render_section("not controlled", ", ".join(response.uncontrolled)))
    if query.why:
        separator = " " if format_query_outcome(exchange)[0] else ""
        why = f"{separator}Asked because it {escape_control_characters(query.why)}."
        parts.append(Content.assemble(format_query_outcome(exchange), (why, "dim")))
    return parts


def _render_section(name: str, text: str, ink: str = "$text-muted") -> Content:
    rest = len(text) - MAX_DISPLAYED_CHARACTERS
    note = f" … and {rest:,} more characters, stored whole" if rest > 0 else ""
    return Content.assemble(
        (escape_control_characters(name), f"bold {ink}"),
        ("▸", "dim"),
        escape_control_characters(text[:MAX_DISPLAYED_CHARACTERS]),
        (note if text else "(empty)", "dim italic"),
    )
