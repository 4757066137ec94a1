"""For a case with no base: the catalogue's releases that have the suspect's tokenizer."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from voirdire.engine.core.errors import BadInput, VoirdireError
from voirdire.engine.models.catalogue.entries import CatalogueEntry, list_catalogue_entries
from voirdire.engine.models.local.checkpoint import Checkpoint
from voirdire.engine.models.local.cost_estimate import format_size
from voirdire.engine.records import SuggestedCandidate

MAX_CONCURRENT_LISTINGS = 8


def suggest_candidates(
    tokenizers: Collection[str | None], budget: int
) -> Sequence[SuggestedCandidate]:
    """`budget` is the bytes that loaded weights may take. Only file listings are fetched."""
    known = [model for model in list_catalogue_entries() if model.family.tokenizer in tokenizers]
    if not known:
        found = "is none of the catalogue's" if any(tokenizers) else "could not be identified"
        raise BadInput(
            f"The lineup is empty, and the suspect's tokenizer {found}. Name a base with --base."
        )
    with ThreadPoolExecutor(MAX_CONCURRENT_LISTINGS) as pool:
        return list(pool.map(lambda model: _build_suggestion(model, budget), known))


def _build_suggestion(known: CatalogueEntry, budget: int) -> SuggestedCandidate:
    facts = known.id, known.parameter_count
    try:
        size = Checkpoint(known.id).fetch_download_size()
    except VoirdireError:
        return SuggestedCandidate(*facts, "gated" if known.family.is_gated else "cannot be fetched")
    cost = f"{format_size(size)} to download" if size else "on this machine"
    fits = 2 * known.parameter_count <= budget
    return SuggestedCandidate(*facts, cost if fits else f"{cost}; larger than memory", fits)
