"""The transcript: every query put to one suspect. Only the rows in view are drawn."""

from typing import ClassVar

from rich.segment import Segment
from textual import events
from textual.binding import Binding, BindingType
from textual.cache import LRUCache
from textual.content import Content
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.style import Style

from voirdire.engine.core.events import Exchange
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.tui.formatting import format_query_source

LINE_CACHE_SIZE = 256


class TranscriptView(ScrollView, can_focus=True):
    """It follows new exchanges until the operator moves or scrolls up."""

    BORDER_TITLE = "3 Transcript"
    ALLOW_MAXIMIZE = True
    COMPONENT_CLASSES: ClassVar[set[str]] = {"transcript--cursor"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(keys, f"move({by})", show=False)
        for keys, by in {
            **{"up": -1, "down": 1, "pageup": -10, "pagedown": 10},
            **{"home": -(10**9), "end": 10**9},
        }.items()
    ]

    class CursorMoved(Message):
        pass

    def __init__(self, classes: str) -> None:
        super().__init__(classes=classes)
        self._exchanges: list[Exchange] = []
        self._strip_cache = LRUCache[object, Strip](LINE_CACHE_SIZE)
        self.cursor, self._is_following = 0, True

    @property
    def selected_exchange(self) -> Exchange | None:
        return self._exchanges[self.cursor] if self._exchanges else None

    def show_exchanges(self, exchanges: list[Exchange]) -> None:
        if len(exchanges) == len(self._exchanges) and exchanges[-1:] == self._exchanges[-1:]:
            return
        self._is_following |= exchanges[:1] != self._exchanges[:1] or self.cursor >= len(exchanges)
        if exchanges[:1] != self._exchanges[:1]:
            self._strip_cache.clear()
        self._exchanges = list(exchanges)
        self.virtual_size = Size(0, 2 * len(exchanges))
        if self._is_following:
            self.move_cursor(len(exchanges) - 1)
        self.refresh()

    def move_cursor(self, index: int) -> None:
        last = len(self._exchanges) - 1
        self.cursor, self._is_following = max(0, min(index, last)), index >= last
        self.border_subtitle = "" if self._is_following else "end follows"
        self.on_resize()
        self.call_after_refresh(self.on_resize)  # a scroll bar may only now have come
        self.post_message(self.CursorMoved())
        self.refresh()

    def find_next(self, text: str) -> bool:
        """Go to the next exchange that holds the text."""
        count, text = len(self._exchanges), text.casefold()
        for index in ((self.cursor + ahead) % count for ahead in range(1, count + 1)):
            exchange = self._exchanges[index]
            fields = (
                format_query_source(exchange.query),
                exchange.query.prompt + exchange.response.text,
            )
            if any(text in field.casefold() for field in fields):
                self.move_cursor(index)
                return True
        return False

    def action_move(self, by: int) -> None:
        self.move_cursor(self.cursor + by)

    def on_resize(self) -> None:
        self.scroll_to_region(
            Region(0, 2 * self.cursor, 1, 2), animate=False, immediate=True, force=True
        )

    def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self):
            self.move_cursor((offset.y + self.scroll_offset.y) // 2)

    def on_mouse_scroll_up(self) -> None:
        self._is_following, self.border_subtitle = False, "end follows"

    def render_line(self, y: int) -> Strip:
        index, half = divmod(self.scroll_offset.y + y, 2)
        width = self.scrollable_content_region.width
        if index >= len(self._exchanges):
            return Strip.blank(width, self.rich_style)
        parts = ["transcript--cursor"] if index == self.cursor else []
        exchange, style = self._exchanges[index], self.get_visual_style(*parts)
        key = exchange.model, exchange.number, half, width, bool(parts), self.app.theme
        if key not in self._strip_cache:
            line = (
                _render_preview(exchange, width)
                if half
                else _render_heading(index + 1, exchange, bool(parts))
            )
            spans = line.truncate(width, ellipsis=True).render(
                style, "", lambda name: Style.parse(str(name))
            )
            strip = Strip(Segment(text, look.rich_style) for text, look in spans)
            self._strip_cache[key] = strip.adjust_cell_length(width, style.rich_style)
        return self._strip_cache[key]


def format_query_outcome(exchange: Exchange) -> tuple[str, str]:
    """What a query with a known answer showed, and its style."""
    query, response = exchange.query, exchange.response
    if response.withheld:
        return "· no answer", "dim"
    if query.known_answers:
        if (who := query.find_known_responder(response.text)) == query.source:
            return f"● like {escape_control_characters(who)}", "bold"
        return (
            (f"○ like {escape_control_characters(who)}", "$text-primary")
            if who
            else ("· neither", "dim")
        )
    if query.expected:
        right = query.matches_expected(response.text.removeprefix(query.prompt))
        return ("✓ right", "$text-success") if right else ("✗ wrong", "$text-error")
    return "", ""


def _render_heading(position: int, exchange: Exchange, selected: bool) -> Content:
    result, style = format_query_outcome(exchange)
    return Content.assemble(
        (f"{'▸' if selected else ' '}{position:>2} ", "dim"),
        (f"{result[:1] or ' '} ", style),
        escape_control_characters(format_query_source(exchange.query)),
        (result[1:] and f" ·{result[1:]}", style),
    )


def _render_preview(exchange: Exchange, width: int) -> Content:
    prompt, room = exchange.query.prompt, max(12, (width - 6) // 2)
    return Content.assemble(
        "      ",
        (
            escape_control_characters(prompt if len(prompt) <= room else f"…{prompt[1 - room :]}"),
            "dim",
        ),
        ("▸", "$text-primary"),
        escape_control_characters(exchange.response.text[:width]),
    )
