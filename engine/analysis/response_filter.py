"""Sort a suspect's responses into those that say something about it, and those that do not."""

from collections.abc import Hashable

from voirdire.engine.analysis.state import SuspectState
from voirdire.engine.core.events import Exchange
from voirdire.engine.core.normalization import normalize_text
from voirdire.engine.methods.method import Sample


class ResponseFilter:
    """`usable_exchanges` grows with the dossier. A response that is blank or canned is no evidence.

    An ordinary response is canned once it has been given to two different prompts. An
    exchange that a log repeats, even with other request IDs or timestamps, is usable only once.
    """

    def __init__(self, dossier: SuspectState) -> None:
        self._suspect_state, self._processed_count, self._has_leading_whitespace = dossier, 0, False
        self._first_prompt_by_response: dict[str, str] = {}
        self._canned_responses: set[str] = set()
        self._transcript_keys: set[Hashable] = set()
        self.usable_exchanges: list[Exchange] = []

    def process_new_exchanges(self) -> bool:
        """True means that a response that was usable before has turned out to be canned."""
        fresh, self._processed_count = (
            self._suspect_state.exchanges[self._processed_count :],
            len(self._suspect_state.exchanges),
        )
        fresh = list(filter(self._register_exchange, fresh))
        known, before = len(self._canned_responses), len(self.usable_exchanges)
        for exchange in fresh:
            response = exchange.response
            self._has_leading_whitespace |= response.text[:1].isspace()
            words, query = _normalize_response(exchange), exchange.query
            if (
                query.is_passive
                and self._first_prompt_by_response.setdefault(words, query.text) != query.text
            ):
                self._canned_responses.add(words)
        if len(self._canned_responses) > known:
            self.usable_exchanges = list(filter(self._is_informative, self.usable_exchanges))
        shrank = len(self.usable_exchanges) < before
        self.usable_exchanges += filter(self._is_informative, fresh)
        return shrank

    def build_sample(self, exchange: Exchange) -> Sample:
        """With the white space that a chat, or a server that strips it, leaves out."""
        query, text, route = (
            exchange.query,
            exchange.response.text,
            self._suspect_state.capabilities,
        )
        # A log has no connection check, but then none of its responses starts with a space.
        strips = (
            route.strips
            if route
            else query.source == "recorded" and not self._has_leading_whitespace
        )
        word = text[:1].isalnum() or text[:1] in "([“‘$"
        lost = strips and word and not query.prompt[-1:].isspace()
        return Sample(query, text, "\n" if query.mode == "chat" else " " * lost)

    def _register_exchange(self, exchange: Exchange) -> bool:
        """Remember `exchange`, and return False if it repeats an earlier one of a log."""
        if exchange.query.source != "recorded" or exchange.response.withheld:
            return True
        query = exchange.query
        key = (normalize_text(query.prompt), normalize_text(exchange.response.text), query.context)
        is_new = key not in self._transcript_keys
        self._transcript_keys.add(key)
        return is_new

    def _is_informative(self, exchange: Exchange) -> bool:
        words = _normalize_response(exchange)
        canned = exchange.query.is_passive and words in self._canned_responses
        return bool(words) and not (canned or exchange.response.withheld)


def _normalize_response(exchange: Exchange) -> str:
    return " ".join(exchange.response.text.casefold().split())
