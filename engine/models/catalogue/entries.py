"""The open models that voirdire knows: their sizes, families, tokenizers and parents."""

import tomllib
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, field

from voirdire.engine.case.schema import PositiveFloat
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.paths import get_data_directory
from voirdire.engine.readers.files import convert_settings, read_toml
from voirdire.engine.records import Record

# Catalogued sizes are rounded, and a fine-tune may add a few tokens or untie its head.
SIZE_TOLERANCE = 0.05
MAX_ADDED_TOKENS = 1024
# Above this ratio of parameter counts, a parent was a teacher, and its weights are not shared.
MAX_SAME_SIZE_RATIO = 1.2
NO_PARENT = "none"
UNCONFIRMED_PREFIX = "?"
# A model from outside the catalogue is guessed to be as strong for its size as a recent family.
DEFAULT_PARAMETER_EFFICIENCY = 3.0


class _ModelRow(Record, frozen=True, array_like=True):
    id: Annotated[str, Meta(min_length=1)] = field(name="id")
    billion_parameters: PositiveFloat = field(name="billions")
    parent: str = field(name="parent", default="")
    kind: Literal["", "chat"] = field(name="kind", default="")


class ModelFamily(Record, frozen=True, forbid_unknown_fields=True):
    """catalogue.toml explains each field."""

    name: str = field(name="name")
    architecture: str = field(name="architecture")
    tokenizer: str = field(name="tokenizer")
    models: tuple[_ModelRow, ...] = field(name="models")
    parameter_efficiency: PositiveFloat = field(
        name="strength", default=DEFAULT_PARAMETER_EFFICIENCY
    )
    vocabulary_sizes: tuple[int, ...] = field(name="vocabulary", default=())
    series: str = field(name="series", default="")
    training_data: str = field(name="data", default="")
    is_gated: bool = field(name="gated", default=False)
    is_reference_pool: bool = field(name="strangers", default=False)


class _UserCatalogue(Record, frozen=True, forbid_unknown_fields=True):
    families: list[dict[str, Any]] = field(name="families", default_factory=list)


class CatalogueEntry(NamedTuple):
    id: str
    parameter_count: float
    parent: str
    family: ModelFamily
    is_chat: bool = False
    # An unconfirmed parent. It is never counted as independent, and never as an ancestor.
    possible_parent: str = ""

    @property
    def effective_parameter_count(self) -> float:
        """A guess, in GPT-2's parameters."""
        return self.parameter_count * self.family.parameter_efficiency

    def iter_ancestors(self) -> Iterator[CatalogueEntry]:
        """Its parent first."""
        seen, known = {self.id}, lookup_model(self.parent)
        while known and known.id not in seen:
            yield known
            seen.add(known.id)
            known = lookup_model(known.parent)

    def list_lineage_ids(self) -> set[str]:
        """Return its id, and those of the models of at most its size that it may derive from."""
        max_count = MAX_SAME_SIZE_RATIO * self.parameter_count
        lineage = [
            self,
            *(entry for entry in self.iter_ancestors() if entry.parameter_count <= max_count),
        ]
        return {*(entry.id, entry.possible_parent) for entry in lineage} - {""}


def get_user_catalogue_path() -> Path:
    """The user's additions, in the form of catalogue.toml."""
    return get_data_directory() / "catalogue.toml"


def list_catalogue_entries() -> tuple[CatalogueEntry, ...]:
    return _load_catalogue(*_get_catalogue_version())[0]


def lookup_model(name: str) -> CatalogueEntry | None:
    """The model with this Hub id, in any letter case, with or without its owner."""
    return _load_catalogue(*_get_catalogue_version())[1].get(_normalize_model_id(name))


def search_catalogue(words: Sequence[str]) -> list[CatalogueEntry]:
    """Those whose id, family or tokenizer holds each word."""
    texts = (
        (k, f"{k.id} {k.family.name} {k.family.tokenizer}".lower())
        for k in list_catalogue_entries()
    )
    return [known for known, text in texts if all(word.lower() in text for word in words)]


def _get_catalogue_version() -> tuple[Path, int]:
    path = get_user_catalogue_path()
    return path, path.stat().st_mtime_ns if path.exists() else 0


@lru_cache(1)
def _load_catalogue(
    path: Path, changed: int
) -> tuple[tuple[CatalogueEntry, ...], dict[str, CatalogueEntry]]:
    """A family that the user names again gains their models, and keeps what they do not change."""
    tables = {table["name"]: table for table in _load_bundled_families()}
    for table in (
        convert_settings(read_toml(path), _UserCatalogue, str(path)).families if changed else ()
    ):
        if not isinstance(added := table.get("models", []), list):
            raise BadInput(f"In {path}: `models` must be a list.")
        old = tables.get(name := str(table.get("name")), {"models": []})
        tables[name] = old | table | {"models": old["models"] + added}
    families = (
        convert_settings(table, ModelFamily, f"{path}, family {n}") for n, table in tables.items()
    )
    models = [_parse_row(row, family) for family in families for row in family.models]
    # A folder's own name is never taken for an id.
    short = {k.id.rpartition("/")[2]: k for k in models[::-1] if not Path(k.id).is_absolute()}
    names = short | {known.id: known for known in models}
    return tuple(models), {_normalize_model_id(name): known for name, known in names.items()}


def _parse_row(row: _ModelRow, family: ModelFamily) -> CatalogueEntry:
    parent = row.parent.removeprefix(UNCONFIRMED_PREFIX)
    is_confirmed = parent == row.parent
    return CatalogueEntry(
        id=row.id,
        parameter_count=row.billion_parameters * 1e9,
        parent=parent if is_confirmed else "",
        family=family,
        is_chat=row.kind == "chat",
        possible_parent="" if is_confirmed else parent,
    )


@cache
def _load_bundled_families() -> list[dict[str, Any]]:
    text = files(__package__).joinpath("catalogue.toml").read_text("utf-8")
    return list(tomllib.loads(text)["families"])


def _normalize_model_id(name: str) -> str:
    return name.lower().replace("meta-llama-3.", "llama-3.")


def find_entries_by_shape(
    architecture: str, vocabulary_size: int, parameter_counts: Sequence[float]
) -> list[CatalogueEntry]:
    """Return the models with this architecture, vocabulary size and one of `parameter_counts`."""
    return [
        known
        for known in list_catalogue_entries()
        if known.family.architecture == architecture
        and any(
            abs(vocabulary_size - row_count) <= MAX_ADDED_TOKENS
            for row_count in known.family.vocabulary_sizes or (vocabulary_size,)
        )
        and any(
            abs(known.parameter_count / count - 1) <= SIZE_TOLERANCE for count in parameter_counts
        )
    ]
