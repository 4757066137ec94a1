"""Add a model of the user's own to the catalogue, and with it its tokenizer."""

from pathlib import Path

lazy import tomlkit

from voirdire.engine.case.schema import resolve_model_path
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import ProgressCallback
from voirdire.engine.core.filesystem import create_file_lock, write_atomically
from voirdire.engine.models.catalogue.entries import (
    NO_PARENT,
    CatalogueEntry,
    get_user_catalogue_path,
    list_catalogue_entries,
    lookup_model,
)
from voirdire.engine.models.local.causal_lm_loader import CausalLMLoader
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.tokenizers import signatures
from voirdire.engine.models.tokenizers.registry import TokenizerRegistry


def add_model(model: str, parent: str, family: str, report: ProgressCallback) -> CatalogueEntry:
    """`parent` must be said: a fine-tune taken for pretrained would match its siblings."""
    model = resolve_model_path(model, Path.cwd())
    if "://" in model:
        raise BadInput("Only a Hub id, a folder or a GGUF file can be added, and not an endpoint.")
    if known := lookup_model(model):
        raise BadInput(f"{known.id} is in the catalogue already.")
    above = lookup_model(resolve_model_path(parent, Path.cwd()))
    if not above and parent.lower() != NO_PARENT:
        raise BadInput(
            "Give --parent: the catalogued model that it was tuned from, or none if it was "
            "trained from scratch. Add that parent first if need be."
        )
    source = CausalLMLoader(model, ModelCache("cpu"), report)
    family = family or (above.family.name if above else Path(model).name)
    row = [model, float(f"{source.parameter_count / 1e9:.3g}"), *([above.id] if above else [])]
    table: dict[str, object] = {"name": family, "models": [row]}
    if all(known.family.name != family for known in list_catalogue_entries()):
        config = source.config.get_text_config()
        table |= {"architecture": config.model_type, "vocabulary": [config.vocab_size]}
        table["tokenizer"] = _register_tokenizer(source, family, report)
    path = get_user_catalogue_path()
    with create_file_lock(path.with_suffix(".lock")):
        document = tomlkit.parse(path.read_text("utf-8-sig") if path.exists() else "")
        document.setdefault("families", tomlkit.aot()).append(table)
        write_atomically(path, tomlkit.dumps(document).encode())
    added = lookup_model(model)
    assert added
    return added


def _register_tokenizer(source: CausalLMLoader, family: str, report: ProgressCallback) -> str:
    """That of a known one that splits the probes alike; else it is recorded under the family's."""
    if not source.tokenizer.is_fast:
        return family
    own, known = (
        signatures.TokenizerAdapter.from_tokenizer(
            source.tokenizer.backend_tokenizer
        ).build_signature(),
        TokenizerRegistry(report),
    )
    records = known.signatures | {
        name: found.build_signature() for name, found in known.iter_cached_tokenizers(set())
    }
    if name := next(
        (name for name, other in records.items() if other.token_counts == own.token_counts), ""
    ):
        return name
    name = f"{family} (added)" if family in records else family
    signatures.save_signature(name, own)
    return name
