"""The panel: a case's bases, their ancestors and the reference models, linked by lineage."""

from collections.abc import Iterable
from itertools import combinations

from voirdire.engine.candidates import weight_similarity
from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.candidates.lineage import LineageNode, build_node, find_same_shape
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.errors import BadInput, VoirdireError
from voirdire.engine.core.events import Progress
from voirdire.engine.models.catalogue.entries import lookup_model
from voirdire.engine.models.local.model import LocalModel
from voirdire.engine.models.protocol import Capability

# After this many failed downloads the Hub is taken to be unreachable, and only the disk is tried.
MAX_FAILED_DOWNLOADS = 3


class ModelPanel:
    """`bases` are those that can score text. `references` are all the other models."""

    def __init__(self, lineup: CandidateSet, unavailable_names: Iterable[str] = ()) -> None:
        self._candidates, self.unavailable_names = lineup, set(unavailable_names)
        case = lineup.case
        self.bases = [
            build_node(entry, model)
            for entry, model in zip(case.bases, lineup.bases, strict=True)
            if Capability.SCORE in model.detect_capabilities()
        ]
        self.references = list(map(build_node, case.references, lineup.references, strict=True))
        for reference in self.references:
            if Capability.SCORE not in reference.model.detect_capabilities():
                raise BadInput(f"The reference model {reference.name} cannot {Capability.SCORE}.")
        for base in self.bases:
            self._add_parents(base)

    @property
    def nodes(self) -> list[LineageNode]:
        return self.bases + self.references

    def list_independent_models(self, base: LineageNode) -> list[LineageNode]:
        """Return the nodes outside the lineage of `base`, with duplicates counted once."""
        return [n for n in self.nodes if not (n.duplicate_of or base.is_related_to(n))]

    def ensure_node(self, name: str) -> LineageNode | None:
        """Return the node of model `name`, added as a reference if need be; None if unavailable."""
        node = self._find_node(name) or self._add_reference(name)
        self._update_edges()
        return node

    def measure_relations(self) -> None:
        """Compare the local models' weights, and link those that are duplicates or related."""
        for first, second in combinations(self.nodes, 2):
            is_catalogued_pair = first.catalogue_entry and second.catalogue_entry
            if is_catalogued_pair and first.catalogue_entry != second.catalogue_entry:
                continue
            if first in self.nodes and second in self.nodes and not first.duplicate_of:
                match weight_similarity.compare_models(first, second):
                    case "identical":
                        self._merge_duplicate(first, second)
                    case "related" if not first.is_related_to(second):
                        _join_related_nodes(first, second)

    def _merge_duplicate(self, original: LineageNode, duplicate: LineageNode) -> None:
        """Give `original` what is known of `duplicate`. A duplicate reference model is dropped."""
        if duplicate in self.bases:
            duplicate.duplicate_of = original
        else:
            self.references.remove(duplicate)
            for node in self.nodes:
                node.parents = [original if p is duplicate else p for p in node.parents]
                if duplicate in node.relatives:
                    node.relatives.remove(duplicate)
                    node.add_relative(original)
        is_own_parent = original in original.parents or duplicate in original.parents
        if is_own_parent or not original.has_known_ancestry:
            original.catalogue_entry = original.catalogue_entry or duplicate.catalogue_entry
            # A copy of a declared parent has that parent's ancestry, or none if it is unstated.
            original.parent_names = (
                duplicate.parent_names or [] if is_own_parent else duplicate.parent_names
            )
            original.parents = [p for p in duplicate.parents if p is not original]
            original.blocking_reason = ""
            if original in self.bases:
                self._add_parents(original)
        duplicate.parents, duplicate.relatives = original.parents, original.relatives
        duplicate.catalogue_entry = original.catalogue_entry
        duplicate.blocking_reason = original.blocking_reason

    def _add_parents(self, base: LineageNode) -> None:
        """Add the parents of `base`, without which their other descendants would match it."""
        if base.parent_names is None:
            base.blocking_reason = _format_unknown_ancestry(base)
        for name in base.parent_names or ():
            if not self.ensure_node(name):
                base.blocking_reason = _format_missing_parent(base, f"derives from {name}")
        for name in _list_possible_parents(base):
            if node := self.ensure_node(name):
                base.add_relative(node)
            else:
                base.blocking_reason = _format_missing_parent(base, f"may derive from {name}")
        self._update_edges()

    def _update_edges(self) -> None:
        for node in self.nodes:
            for parent in map(self._find_node, node.parent_names or ()):
                if parent and parent not in (node, *node.parents):
                    node.parents.append(parent)
            entry = node.catalogue_entry
            if entry and (relative := self._find_node(entry.possible_parent)):
                node.add_relative(relative)

    def _find_node(self, name: str) -> LineageNode | None:
        entry = lookup_model(name.partition("@")[0])
        for node in self.nodes:
            if name in (node.name, node.entry.model) or node.catalogue_entry == entry is not None:
                return node
        return None

    def _add_reference(self, name: str) -> LineageNode | None:
        """Add a checkpoint, unless default reference models are off or it cannot be fetched."""
        if (
            not self._candidates.case.use_default_references
            or name in self.unavailable_names
            or "://" in name
        ):
            return None
        catalogue_entry = lookup_model(name)
        entry = ModelConfig(catalogue_entry.id if catalogue_entry else name)
        model = self._candidates.factory.open_model(entry)
        assert isinstance(model, LocalModel)
        try:
            is_hub_unreachable = len(self.unavailable_names) >= MAX_FAILED_DOWNLOADS
            if is_hub_unreachable and not model.checkpoint.find_local_directory():
                return None
            model.checkpoint.fetch_download_size()
            self.references.append(build_node(entry, model))
        except VoirdireError:
            self.mark_unavailable(name)
            return None
        return self.references[-1]

    def mark_unavailable(self, name: str) -> None:
        self.unavailable_names.add(name)
        self._candidates.factory.report(
            Progress(f"Continuing without {name}, which cannot be fetched")
        )


def _join_related_nodes(first: LineageNode, second: LineageNode) -> None:
    """Link two models with related weights. One of unknown ancestry descends from a root."""
    for parent, child in ((first, second), (second, first)):
        if parent.parent_names == [] and not child.has_known_ancestry:
            child.parents.append(parent)
            return
    first.add_relative(second)


def _list_possible_parents(base: LineageNode) -> list[str]:
    """Return unconfirmed parents. A model card may skip a generation, such as an Instruct model."""
    if base.entry.parent:
        return []
    if entry := base.catalogue_entry:
        return [entry.possible_parent] if entry.possible_parent else []
    ancestor_ids = {parent.catalogue_entry.id for parent in base.parents if parent.catalogue_entry}
    return [entry.id for entry in find_same_shape(base) if entry.parent in ancestor_ids]


def _format_unknown_ancestry(base: LineageNode) -> str:
    message = (
        f"No match on {base.name} is possible until its ancestry is declared. Give --parent, or "
        '`parent` in the case file: the model that it was fine-tuned or copied from, or "none" if '
        "it was trained from scratch."
    )
    if same_shape := find_same_shape(base):
        message += f" It has the shape of {', '.join(entry.id for entry in same_shape[:4])}."
    return message


def _format_missing_parent(base: LineageNode, relation: str) -> str:
    return (
        f"No match on {base.name} is possible: it {relation}, whose other descendants would be "
        "taken for its own. Add that model with --filler, or give the true `parent` in a case file."
    )
