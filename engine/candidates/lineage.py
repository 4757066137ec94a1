"""Each model's family and ancestry: declared, catalogued or measured, and never guessed."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

lazy from huggingface_hub import metadata_load

from voirdire.engine.case.endpoint_url import parse_endpoint
from voirdire.engine.case.schema import ModelConfig, resolve_model_path
from voirdire.engine.models.catalogue.entries import (
    DEFAULT_PARAMETER_EFFICIENCY,
    MAX_SAME_SIZE_RATIO,
    NO_PARENT,
    CatalogueEntry,
    ModelFamily,
    find_entries_by_shape,
    lookup_model,
)
from voirdire.engine.models.local.checkpoint import MODEL_CARD
from voirdire.engine.models.local.model import LocalModel
from voirdire.engine.models.protocol import Model


@dataclass(eq=False)
class LineageNode:
    """A base or a reference model, and its links to the others.

    Attributes:
        parent_names: The parents that are declared or catalogued; None if its ancestry is unknown.
        parents: Its parents among the nodes.
        relatives: Nodes that may share its weights, where descent is not established.
        duplicate_of: An earlier base with the same weights.
        blocking_reason: Why it cannot be matched, if it cannot.
        loss: Nats per character on ordinary text; 0 until it is measured.
    """

    entry: ModelConfig
    model: Model
    catalogue_entry: CatalogueEntry | None
    parameter_count: float
    parent_names: list[str] | None
    parents: list[LineageNode] = field(default_factory=list)
    relatives: list[LineageNode] = field(default_factory=list)
    duplicate_of: LineageNode | None = None
    blocking_reason: str = ""
    loss: float = 0.0

    @property
    def name(self) -> str:
        return self.entry.label

    @property
    def has_known_ancestry(self) -> bool:
        return self.parent_names is not None or bool(self.parents)

    @property
    def family(self) -> ModelFamily | None:
        """Its own catalogued family, or else that of its nearest catalogued ancestor."""
        entries = (node.catalogue_entry for node in (self, *self.list_ancestors()))
        return next((entry.family for entry in entries if entry), None)

    @property
    def family_name(self) -> str:
        """The family to report: the user's label, or else the catalogue's series."""
        family = self.family
        return self.entry.release_group or (family.series or family.name if family else "")

    @property
    def group_name(self) -> str:
        """The label that it shares with the bases from which it is not to be told apart."""
        original = self.duplicate_of or self
        return original.entry.release_group or original.name

    @property
    def effective_parameter_count(self) -> float:
        """An estimate before any weights are loaded, in GPT-2's parameters."""
        return self.parameter_count * (
            self.family.parameter_efficiency if self.family else DEFAULT_PARAMETER_EFFICIENCY
        )

    @property
    def is_quantized(self) -> bool:
        if not isinstance(model := self.model, LocalModel):
            return False
        return bool(model.checkpoint.gguf_filename) or hasattr(
            model.loader.config, "quantization_config"
        )

    def list_ancestors(self) -> list[LineageNode]:
        """Return its ancestors among the nodes, nearest first."""
        ancestors = list(self.parents)
        for node in ancestors:
            ancestors += [p for p in node.parents if p not in ancestors and p is not self]
        return ancestors

    def list_tuning_ancestors(self) -> list[LineageNode]:
        """Return the ancestors of its own size. A larger teacher acts more like a sibling."""
        max_count = MAX_SAME_SIZE_RATIO * self.parameter_count
        return [node for node in self.list_ancestors() if node.parameter_count <= max_count]

    def list_catalogued_ancestors(self) -> list[CatalogueEntry]:
        """Return the catalogue's entries for all its ancestors, whether or not they are nodes."""
        entries = (node.catalogue_entry for node in (self, *self.list_ancestors()))
        lineages = ((entry, *entry.iter_ancestors()) for entry in entries if entry)
        return [
            entry for entry in (*lineage for lineage in lineages) if entry != self.catalogue_entry
        ]

    def is_descendant_of(self, other: LineageNode) -> bool:
        return other in self.list_ancestors() or (
            other.catalogue_entry in self.list_catalogued_ancestors()
        )

    def is_grouped_with(self, other: LineageNode) -> bool:
        """Return whether the two are duplicates, or declared to be releases of one model."""
        return self.group_name == other.group_name

    def is_ancestor_or_same(self, other: LineageNode) -> bool:
        """Return whether descent from `other` implies descent from this node."""
        return other.is_grouped_with(self) or other.is_descendant_of(self)

    def is_related_to(self, other: LineageNode) -> bool:
        """Return whether `other` may share its weights, and so is no independent model."""
        tuning_lineage = [self, *self.list_tuning_ancestors()]
        relatives = [*node.relatives for node in tuning_lineage]
        if any(node.is_ancestor_or_same(other) for node in tuning_lineage + relatives):
            return True
        return not self.list_lineage_ids().isdisjoint(other.list_lineage_ids())

    def list_lineage_ids(self) -> set[str]:
        """Return the ids of the catalogued models whose weights it has, or may have, inherited."""
        entries = (node.catalogue_entry for node in (self, *self.list_tuning_ancestors()))
        return {*entry.list_lineage_ids() for entry in entries if entry}

    def is_sibling_of(self, other: LineageNode) -> bool:
        """Return whether the catalogue or the user puts their tuning lineages in one family."""
        return self.family == other.family is not None or any(
            first.entry.sibling_of == second.name or second.entry.sibling_of == first.name
            for first in (self, *self.list_tuning_ancestors())
            for second in (other, *other.list_tuning_ancestors())
        )

    def has_same_data_as(self, other: LineageNode) -> bool:
        return bool(
            self.family
            and other.family
            and self.family.training_data == other.family.training_data != ""
        )

    def has_same_tokenizer_as(self, other: LineageNode) -> bool:
        return bool(
            self.family and other.family and self.family.tokenizer == other.family.tokenizer
        )

    def add_relative(self, other: LineageNode) -> None:
        if other is not self and other not in self.relatives:
            self.relatives.append(other)
            other.relatives.append(self)


def find_catalogue_entry(entry: ModelConfig) -> CatalogueEntry | None:
    address = parse_endpoint(entry.model)
    return lookup_model(
        address.model_name if address else resolve_model_path(entry.model, Path.cwd())
    )


def build_node(entry: ModelConfig, model: Model) -> LineageNode:
    """Describe `model` without its weights."""
    catalogue_entry = find_catalogue_entry(entry)
    if catalogue_entry:
        parameter_count = catalogue_entry.parameter_count
    elif isinstance(model, LocalModel):
        parameter_count = model.loader.parameter_count
    else:
        parameter_count = entry.parameter_count or 0
    parent_names = _read_parent_names(entry, model, catalogue_entry)
    return LineageNode(entry, model, catalogue_entry, parameter_count, parent_names)


def find_same_shape(node: LineageNode) -> list[CatalogueEntry]:
    """Return the catalogued models from which an uncatalogued one could have been fine-tuned."""
    if node.catalogue_entry or not isinstance(node.model, LocalModel):
        return []
    config = node.model.loader.config.get_text_config()
    head_size = config.vocab_size * getattr(config, "hidden_size", 0)
    counts = [node.parameter_count, max(1, node.parameter_count - head_size)]
    return find_entries_by_shape(config.model_type, config.vocab_size, counts)


def _read_parent_names(
    entry: ModelConfig, model: Model, catalogue_entry: CatalogueEntry | None
) -> list[str] | None:
    """Return the parents that the case, catalogue, adapter or model card names, or None."""
    if entry.parent:
        return [] if entry.parent.lower() == NO_PARENT else [entry.parent]
    if catalogue_entry:
        return [catalogue_entry.parent] if catalogue_entry.parent else []
    if isinstance(model, LocalModel) and not model.checkpoint.gguf_filename:
        if adapter_base := model.checkpoint.read_adapter_base():
            return [adapter_base]
        with suppress(OSError, ValueError, AttributeError):
            card = metadata_load(model.checkpoint.ensure_metadata() / MODEL_CARD)
            if names := (card or {}).get("base_model"):
                return list(map(str, names if isinstance(names, list) else [names]))
    return None
