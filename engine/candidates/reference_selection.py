"""Choose from the catalogue the fewest reference models that bound an independent suspect."""

import math
from collections.abc import Callable, Iterable, Iterator

lazy from rapidfuzz.distance import Prefix

from voirdire.engine.candidates.lineage import LineageNode, find_same_shape
from voirdire.engine.candidates.panel import ModelPanel
from voirdire.engine.models.catalogue.entries import CatalogueEntry, list_catalogue_entries
from voirdire.engine.models.local.model import LocalModel

# With fewer, one reference model's own residuals decide too much of what counts as common.
MIN_INDEPENDENT_MODELS = 3
# Estimated strength over the base's: of a comparable reference model, and of a stronger one.
COMPARABLE_STRENGTH_RATIO, STRONGER_STRENGTH_RATIO = 0.7, 1.5
# A default reference model's parameters over its base's. The limit is higher for a small base.
MAX_SIZE_RATIO, MAX_SIZE_RATIO_IF_SMALL, SMALL_PARAMETER_COUNT = 2.2, 5, 3.3e9
# Nothing larger is downloaded for a served base, which may be too large for this machine.
MAX_PARAMETERS_FOR_SERVED_BASE = 15e9


def add_default_references(panel: ModelPanel) -> None:
    """Add reference models to `panel` for each base that could be matched, strongest first."""
    for base in sorted(panel.bases, key=lambda base: -base.effective_parameter_count):
        if base.parameter_count and not base.blocking_reason:
            _ReferenceSelector(panel, base).add_references()


class _ReferenceSelector:
    def __init__(self, panel: ModelPanel, base: LineageNode) -> None:
        self._panel, self._base = panel, base

    def add_references(self) -> None:
        base, pool = self._base, self._list_eligible_models()
        siblings = [entry for entry in pool if entry.family == base.family]
        others = [
            entry
            for entry in pool
            if entry.family != base.family and entry.family.is_reference_pool
        ]

        def is_stronger(model: CatalogueEntry | LineageNode) -> bool:
            return (
                model.effective_parameter_count
                >= STRONGER_STRENGTH_RATIO * base.effective_parameter_count
            )

        def is_comparable(model: CatalogueEntry | LineageNode) -> bool:
            return (
                model.effective_parameter_count
                >= COMPARABLE_STRENGTH_RATIO * base.effective_parameter_count
            )

        def is_equal(model: CatalogueEntry | LineageNode) -> bool:
            return is_comparable(model) and not is_stronger(model)

        has_stronger_sibling = self._add_until_count(
            1, lambda n: base.is_sibling_of(n) and is_stronger(n), filter(is_stronger, siblings)
        )
        self._add_until_count(
            1, lambda n: base.is_sibling_of(n) and is_equal(n), filter(is_equal, siblings)
        )
        if has_stronger_sibling:  # it stands for strong models, so the rest need only match in size
            others.sort(
                key=lambda entry: abs(math.log(entry.parameter_count / base.parameter_count))
            )
        else:
            if not self._add_until_count(1, base.is_sibling_of, siblings) and (
                family := base.family
            ):
                same_data = (
                    e for e in others if e.family.training_data == family.training_data != ""
                )
                self._add_until_count(
                    1,
                    lambda n: base.has_same_data_as(n) and is_stronger(n),
                    filter(is_stronger, same_data),
                )
                same_tokenizer = (e for e in others if e.family.tokenizer == family.tokenizer)
                self._add_until_count(1, base.has_same_tokenizer_as, same_tokenizer)
            self._add_until_count(
                2, is_comparable, self._order_by_new_family(filter(is_comparable, others))
            )
        self._add_until_count(1, lambda node: not base.is_sibling_of(node), others)
        self._add_until_count(
            MIN_INDEPENDENT_MODELS, lambda _: True, self._order_by_new_family(others)
        )
        if base.list_tuning_ancestors() or base.relatives:
            self._add_sibling_chat_model()

    def _list_eligible_models(self) -> list[CatalogueEntry]:
        """Return affordable pretrained models outside the lineage, nearest in strength first."""
        base = self._base
        small_limit = min(MAX_SIZE_RATIO_IF_SMALL * base.parameter_count, SMALL_PARAMETER_COUNT)
        limit = max(MAX_SIZE_RATIO * base.parameter_count, small_limit, 2e8)
        if not isinstance(base.model, LocalModel):
            limit = min(limit, MAX_PARAMETERS_FOR_SERVED_BASE)
        lineage = _list_lineage_ids(base)
        eligible = [
            entry
            for entry in list_catalogue_entries()
            if entry.parameter_count <= limit
            and not entry.is_chat
            and lineage.isdisjoint(
                {*entry.list_lineage_ids(), *(a.id for a in entry.iter_ancestors())}
            )
        ]
        base_id = base.catalogue_entry.id if base.catalogue_entry else ""

        def rank_entry(entry: CatalogueEntry) -> tuple[float, int]:
            # Among releases of one size, the one from the base's own release comes first.
            return abs(
                math.log(entry.effective_parameter_count / base.effective_parameter_count)
            ), -Prefix.similarity(entry.id, base_id)

        return sorted(eligible, key=rank_entry)

    def _add_until_count(
        self,
        count: int,
        predicate: Callable[[LineageNode], bool],
        entries: Iterable[CatalogueEntry],
    ) -> bool:
        """Add `entries` until `count` independent models satisfy `predicate`; return whether so."""
        remaining = iter(entries)
        while sum(map(predicate, self._panel.list_independent_models(self._base))) < count:
            if not (entry := next(remaining, None)):
                return False
            represented = {*_list_lineage_ids(node) for node in self._panel.nodes}
            if represented.isdisjoint(entry.list_lineage_ids()):
                self._panel.ensure_node(entry.id)
        return True

    def _add_sibling_chat_model(self) -> None:
        """Chat models resemble each other, and a sibling's chat model measures by how much."""
        siblings = filter(self._base.is_sibling_of, self._panel.list_independent_models(self._base))
        sibling_ids = {node.catalogue_entry.id for node in siblings if node.catalogue_entry}
        for entry in list_catalogue_entries():
            if entry.is_chat and entry.parent in sibling_ids and self._panel.ensure_node(entry.id):
                return

    def _order_by_new_family(self, entries: Iterable[CatalogueEntry]) -> Iterator[CatalogueEntry]:
        """Yield `entries`, with those of families that the panel lacks first."""
        remaining = list(entries)
        while remaining:
            families = [node.family for node in self._panel.nodes]
            entry = next((e for e in remaining if e.family not in families), remaining[0])
            remaining.remove(entry)
            yield entry


def _list_lineage_ids(node: LineageNode) -> set[str]:
    """Return the ids of the catalogued models whose weights `node` may share."""
    # A model of its shape is no safe reference, whatever was declared: it may be a copy.
    return node.list_lineage_ids() or {*entry.list_lineage_ids() for entry in find_same_shape(node)}
