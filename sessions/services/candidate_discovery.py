"""Find a lineup for a case that names no base, by its suspects' tokenizers."""

from collections.abc import Iterable, Sequence
from contextlib import closing

from msgspec.structs import replace

from voirdire.engine.case.loader import LoadedCase
from voirdire.engine.case.schema import Case, ModelConfig, assign_prompt_set
from voirdire.engine.core.errors import BadInput, VoirdireError
from voirdire.engine.core.events import Event, Progress, TaggedRecord, TrafficEvent
from voirdire.engine.records import SuggestedCandidate
lazy from voirdire.engine.runner.candidate_suggestions import suggest_candidates
lazy from voirdire.engine.runner.session_runner import SessionRunner
lazy from voirdire.sessions.services.runner import EventCallback, InMemoryEventStore


class CandidateSuggestions(TaggedRecord, frozen=True, tag="offer"):
    """`events` are the queries that it took, which count towards the session."""

    tokenizers: dict[str, str | None]
    candidates: Sequence[SuggestedCandidate]
    events: list[Event]

    @property
    def summary_lines(self) -> list[str]:
        lines = (
            f"The tokenizer of {s} is {t or 'not identified'}." for s, t in self.tokenizers.items()
        )
        return [*lines, "A child may change its tokenizer, so its base need not be one of these:"]

    @property
    def preselected_models(self) -> list[str]:
        return [release.model for release in self.candidates if release.is_preselected]


def discover_candidates(opened: LoadedCase, emit: EventCallback) -> CandidateSuggestions:
    case, journal = (
        assign_prompt_set(replace(opened.case, methods=("tokenizer",))),
        InMemoryEventStore(()),
    )
    with closing(SessionRunner(case, journal, emit, opened.credentials)) as work:
        work.probe_endpoints()
        work.identify_tokenizers(exhaustive=True)
        if len(work.unreachable_suspects) == len(work.suspects):
            name = work.unreachable_suspects[0]
            raise VoirdireError(f"{name}: {work.state.suspect_states[name].last_error}")
        tokenizers = {
            name: dossier.tokenizer for name, dossier in work.state.suspect_states.items()
        }
        offered = suggest_candidates(tokenizers.values(), work.candidates.model_cache.budget_bytes)
    facts = (e for e in journal.load_events() if isinstance(e, TrafficEvent))
    return CandidateSuggestions(tokenizers, offered, list(facts))


def add_suggested_candidates(opened: LoadedCase, emit: EventCallback) -> LoadedCase:
    """The case with its own lineup or, if it has none, with the offer's."""
    if opened.case.bases:
        return opened
    offer = discover_candidates(opened, emit)
    for line in (
        *offer.summary_lines,
        *(f"  {r.model}: {r.cost_description}" for r in offer.candidates),
    ):
        emit(Progress(line))
    if not offer.preselected_models:
        raise BadInput("None of those releases can be run here. Name a base with --base.")
    return opened._replace(
        case=replace_bases(opened.case, offer.preselected_models), events=offer.events
    )


def replace_bases(case: Case, models: Iterable[str]) -> Case:
    bases = tuple(map(ModelConfig, models))
    fillers = (entry for entry in case.references if ModelConfig(entry.model) not in bases)
    return replace(case, bases=bases, references=tuple(fillers))
