"""Look into one score: which tokens raised or lowered suspicion of a base."""

from collections.abc import Callable, Sequence
from heapq import nlargest
from itertools import combinations
from typing import ClassVar

from msgspec.structs import replace
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from voirdire.engine.analysis.attributions import (
    CLASSIFIER_METHODS,
    compute_rank_correlation,
    get_exchange,
    get_stored_attribution,
    list_explainers,
)
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import Attribution, ExplainRequest
from voirdire.tui.attribution_colours import (
    NEGATIVE_COLOUR,
    POSITIVE_COLOUR,
    render_attribution,
    render_legend,
)
from voirdire.tui.console.display_names import shorten_model_names
from voirdire.tui.console.screens.base_screen import BaseScreen
from voirdire.tui.console.screens.dialogs import bind_key
from voirdire.tui.console.widgets.key_bar import KeyBar
lazy from voirdire.tui.console.screens.faithfulness import FaithfulnessScreen

REDRAW_SECONDS = 0.1
MAX_LISTED_TOKENS, BAR_WIDTH = 16, 20


class AttributionScreen(BaseScreen[None]):
    """`compute` has attributions computed; a replay has none, and shows the stored ones."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1)", "token", False, priority=True, tooltip="The token before"),
        Binding("right", "move(1)", "token", False, priority=True, tooltip="The next token"),
        bind_key(
            "comma", "exchange(-1)", "back", "The response before", show=False, id="exchange(-1)"
        ),
        bind_key(
            "full_stop", "exchange(1)", "next", "The next response", show=False, id="exchange(1)"
        ),
        bind_key("p", "method", "method", "Explain the next method", id="method"),
        bind_key("b", "base", "base", "Explain the next base", id="base"),
        bind_key("c", "contrast", "contrast", "Set the base against another", id="contrast"),
        bind_key("x", "explainer", "explainer", "Use the next explainer", id="explainer"),
        bind_key("s", "stack", "stack", "Show every explainer, and how far they agree", id="stack"),
        bind_key(
            "f", "audit", "trust", "See which explainer to believe on this classifier", id="audit"
        ),
        bind_key("u", "unit", "unit", "Switch between words and tokens", show=False, id="unit"),
        bind_key("m", "mask(1)", "mask", "Mask one more of the top tokens", id="mask(1)"),
        bind_key("M", "mask(-1)", "unmask", "Mask one fewer", show=False, id="mask(-1)"),
        bind_key("P", "pin", "pin", "Put this attribution in the report, or take it out", id="pin"),
        bind_key("escape", "leave", "back", "Go back, and stop computing", id="leave"),
    ]

    def __init__(
        self,
        state: Callable[[], CaseState],
        request: ExplainRequest,
        compute: Callable[[tuple[ExplainRequest, ...] | str], None] | None,
        status: Callable[[], Content],
        pin: Callable[[ExplainRequest], None],
    ) -> None:
        super().__init__()
        self._get_state, self._request, self._compute, self._get_status = (
            state,
            request,
            compute,
            status,
        )
        self._cursor = self._masked_count = 0
        self._is_stacked, self._toggle_pin = False, pin
        self._render_key: object = None

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="pane"):
            yield Static(id="shading")
        yield Static(id="status")
        yield KeyBar()

    def on_mount(self) -> None:
        self._update_request()
        self.set_interval(REDRAW_SECONDS, self._redraw)

    def action_move(self, by: int) -> None:
        self._cursor += by
        self._redraw()

    def action_mask(self, by: int) -> None:
        self._masked_count += by
        self._redraw()

    def action_exchange(self, by: int) -> None:
        self._update_request(
            exchange_number=_get_next_item(
                self._list_exchange_numbers(self._request.method), self._request.exchange_number, by
            )
        )

    def action_method(self) -> None:
        columns = self._get_state().method_infos
        method = _get_next_item(
            [c.method for c in columns if self._list_exchange_numbers(c.method)],
            self._request.method,
        )
        numbers, number = self._list_exchange_numbers(method), self._request.exchange_number
        self._update_request(
            method=method, exchange_number=number if number in numbers else numbers[-1]
        )

    def action_base(self) -> None:
        self._update_request(
            base=_get_next_item(self._get_state().bases, self._request.base), contrast_base=""
        )

    def action_contrast(self) -> None:
        rivals = [base for base in self._get_state().bases if base != self._request.base]
        self._update_request(
            contrast_base=_get_next_item(["", *rivals], self._request.contrast_base)
        )

    def action_explainer(self) -> None:
        self._update_request(
            explainer=_get_next_item(self._list_explainers(), self._request.explainer)
        )

    def action_unit(self) -> None:
        self._update_request(unit=_get_next_item(["word", "token"], self._request.unit))

    def action_stack(self) -> None:
        self._is_stacked = not self._is_stacked
        self._update_request()

    def action_pin(self) -> None:
        self._toggle_pin(self._request)
        self._redraw()

    def action_audit(self) -> None:
        method, stored = (
            self._request.method,
            self._get_state().faithfulness_events.get(self._request.method),
        )
        if self._compute and not (stored and stored.is_final):
            self._compute(method)
        screen = FaithfulnessScreen(self._get_state, method, bool(self._compute), self._get_status)
        self.app.push_screen(screen, lambda _: self._update_request())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        method = self._request.method
        allowed = {
            "explainer": method in CLASSIFIER_METHODS,
            "audit": method in CLASSIFIER_METHODS,
            "stack": method in CLASSIFIER_METHODS,
            "unit": method in (*CLASSIFIER_METHODS, "likelihood"),
            "contrast": method != "one-vs-all"
            and not self._get_state().get_method_info(method).is_decisive,
        }
        return allowed.get(action, True)

    def _list_explainers(self) -> tuple[str, ...]:
        return list_explainers(self._get_state().get_method_info(self._request.method))

    def _list_exchange_numbers(self, method: str) -> list[int]:
        return [
            s.number
            for s in self._get_state().suspect_states[self._request.suspect].score_events[method]
        ]

    def _list_requests(self) -> list[ExplainRequest]:
        names = self._list_explainers() if self._is_stacked else [self._request.explainer]
        return [replace(self._request, explainer=name) for name in names]

    def _update_request(self, **changes: object) -> None:
        request = self._request = replace(self._request, **changes)
        if request.explainer not in (names := self._list_explainers()):
            request = replace(request, explainer=names[0])
        request = request if self.check_action("unit", ()) else replace(request, unit="word")
        self._request = (
            request if self.check_action("contrast", ()) else replace(request, contrast_base="")
        )
        self._masked_count = 0
        found = {
            request: get_stored_attribution(self._get_state(), request)
            for request in self._list_requests()
        }
        wanted = tuple(
            request for request, known in found.items() if not (known and known.is_final)
        )
        if self._compute:
            self._compute(wanted)
        self.refresh_bindings()
        self._redraw()

    def _redraw(self) -> None:
        state, request = self._get_state(), self._request
        found = {d.explainer: get_stored_attribution(state, d) for d in self._list_requests()}
        if own := found[request.explainer]:
            self._cursor %= max(1, len(own.tokens))
            self._masked_count = max(0, min(self._masked_count, len(own.deletion_outputs) - 1))
        seen = (
            request,
            found,
            self._cursor,
            self._masked_count,
            self._get_status(),
            self.app.theme,
            state.pinned_requests,
        )
        if seen == self._render_key:
            return
        self._render_key, exchange = seen, get_exchange(state, request)
        # An attribution may be of the query, and then the response is its context.
        of_query = own and own.text == exchange.query.prompt != exchange.response.text
        label = "response" if of_query else "query"
        context = exchange.response.text if of_query else exchange.query.prompt
        parts = [Text.assemble((f"{label}▸", "dim"), escape_control_characters(context[:300]))]
        parts += [self._render_section(name, attribution) for name, attribution in found.items()]
        known = [(name, attribution) for name, attribution in found.items() if attribution]
        if pairs := [
            (a, b, compute_rank_correlation(x, y)) for (a, x), (b, y) in combinations(known, 2)
        ]:
            cells = (f"{a} and {b} {'-' if r is None else f'{r:+.2f}'}" for a, b, r in pairs)
            parts.append(Text(f"Rank agreement: {', '.join(cells)}"))
        unit = "token" if state.get_method_info(request.method).is_decisive else request.unit
        title = " · ".join(
            ("Attribution", request.suspect, request.method, request.base, f"by {unit}")
        )
        pane = self.query_one(VerticalScroll)
        pane.border_title = Content(shorten_model_names(state.case, title))
        pane.border_subtitle = "pinned to the report" * (request in state.pinned_requests)
        parts += [_render_top_tokens(own)] if own and own.tokens else []
        self.query_one("#shading", Static).update(Text("\n\n").join(parts))
        self.query_one("#status", Static).update(self._get_status())

    def _render_section(self, name: str, attribution: Attribution | None) -> Text:
        heading = Text(name, "bold" if name == self._request.explainer else "")
        if not attribution:
            why = (
                "computing…" if self._compute else "not stored: try b for another base, or go live"
            )
            return Text.assemble(heading, (f"  {why}", "dim"))
        look = self.app.current_theme.dark, not self.app.no_color
        facts = [] if attribution.is_final else ["sharpening…"]
        if self._cursor < len(attribution.tokens):
            start, end, score, error = attribution.tokens[self._cursor]
            spread = f" ± {error:.2g}" if error else ""
            facts.append(
                f"“{escape_control_characters(attribution.text[start:end])}” {score:+.3f}{spread}"
            )
        if self._masked_count < len(attribution.deletion_outputs):
            whole, left = (
                attribution.deletion_outputs[0],
                attribution.deletion_outputs[self._masked_count],
            )
            change = f" → {left:.2f} with {self._masked_count} masked" if self._masked_count else ""
            facts.append(f"score {whole:.2f}{change}")
        if attribution.completeness_error is not None:
            facts.append(f"completeness error {attribution.completeness_error:+.3f}")
        lines = [
            Text.assemble(heading, "  ", " · ".join(facts)),
            render_attribution(attribution, *look, self._cursor, self._masked_count),
            render_legend(attribution, *look),
            *[Text(f"⚠ {attribution.warning}", "bold")] * bool(attribution.warning),
        ]
        return Text("\n" if self._is_stacked else "\n\n").join(lines)


def _render_top_tokens(attribution: Attribution) -> Text:
    """The tokens that count most, each with a bar to the left for against, or the right for for."""
    lines = [Text("The strongest", "bold")]
    for start, end, score, _ in nlargest(
        MAX_LISTED_TOKENS, attribution.tokens, lambda t: abs(t[2])
    ):
        bar = "━" * round(BAR_WIDTH * abs(score) / attribution.max_abs_score)
        left, right = ("", bar) if score > 0 else (bar, "")
        word = Text(escape_control_characters(attribution.text[start:end].strip()))
        word.truncate(18, overflow="ellipsis", pad=True)
        sides = (
            (left.rjust(BAR_WIDTH), NEGATIVE_COLOUR.hex),
            ("│", "dim"),
            (right, POSITIVE_COLOUR.hex),
        )
        lines.append(Text.assemble(word, f"{score:+8.3f} ", *sides))
    return Text("\n").join(lines)


def _get_next_item[Item](items: Sequence[Item], item: Item, by: int = 1) -> Item:
    return items[(items.index(item) + by) % len(items)]
