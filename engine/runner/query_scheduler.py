"""Choose the next queries: what the evidence proposes, with a few ordinary ones among them."""

from collections.abc import Callable, Collection, Sequence
from itertools import islice

from msgspec.structs import replace

from voirdire.engine.evidence.fixed_probes import ProbeSchedule
from voirdire.engine.evidence.protocol import Evidence, History
from voirdire.engine.records import Query

# The passive methods decide nothing, so they get only one query in so many.
DEFAULT_QUERY_INTERVAL = 16


class QueryScheduler:
    """`side_kinds` decide nothing. With `passive`, some method reads the bank's queries."""

    def __init__(
        self,
        bank: Sequence[Query],
        kinds: Sequence[Evidence],
        side_kinds: Sequence[Evidence],
        passive: bool,
        probes: ProbeSchedule,
    ) -> None:
        (
            self._default_queries,
            self._decisive_tests,
            self._auxiliary_tests,
            self._has_passive_methods,
        ) = bank, kinds, side_kinds, passive
        self.probes = probes

    def select_default_queries(self, used: Collection[str], size: int) -> list[Query]:
        fresh = (query for query in self._default_queries if query.text not in used)
        why = "feeds the methods that read ordinary text"
        return [replace(query, why=why) for query in islice(fresh, max(0, size))]

    def propose_auxiliary_queries(
        self, history: History, admits: Callable[[Query], bool]
    ) -> list[Query]:
        """A run does not fail for a query that decides nothing, so one too long is left out."""
        return list(filter(admits, (*kind.propose(history) for kind in self._auxiliary_tests)))

    def is_auxiliary_query(self, query: Query) -> bool:
        return any(query.source == kind.name for kind in self._auxiliary_tests)

    def plan_next_round(
        self, history: History, used: Collection[str], admits: Callable[[Query], bool]
    ) -> list[Query]:
        """The queries to have answered before the evidence is weighed again."""
        proposed = [*kind.propose(history) for kind in self._decisive_tests]
        if not proposed:
            return []
        auxiliary = self.propose_auxiliary_queries(history, admits)
        probes = self.probes.propose_probes(history, {*used, *(query.text for query in auxiliary)})
        proposed[:0] = [*auxiliary, *filter(admits, probes), *self.probes.propose_repeat(history)]
        ordinary = sum(query.is_passive for query in (*history.sent, *proposed))
        due = self._has_passive_methods and ordinary * DEFAULT_QUERY_INTERVAL <= len(history.sent)
        return (self.select_default_queries(used, bool(due)) + proposed)[: history.remaining]
