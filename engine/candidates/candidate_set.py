"""The bases of a case, and their responses, which the passive methods compare with a suspect's."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from voirdire.engine.case.permissions import require_permissions
from voirdire.engine.case.queries import compute_diversity, load_case_queries
from voirdire.engine.case.schema import Case
from voirdire.engine.classifiers.encoder import Encoder
from voirdire.engine.core.events import Exchange, Progress
from voirdire.engine.core.progress import ProgressGenerator
from voirdire.engine.core.secret_seed import load_secret_seed
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.models import cache
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.offline import OfflineModel
from voirdire.engine.models.protocol import Model
from voirdire.engine.readers.novelty_ranking import rank_by_novelty
from voirdire.engine.records import Decoding, Response

# A classifier learns from at most so many responses of each base, and of each of two fillers.
MAX_TRAINING_RESPONSES, REFERENCE_TRAINING_RESPONSES, MAX_TRAINING_REFERENCES = 500, 96, 2
# Of a longer log, live bases answer only so many prompts.
MAX_TRANSCRIPT_PROMPTS = 200
# Responses written between two turns of the interrogation: a few seconds' work.
RESPONSES_PER_STEP = 64


class CandidateSet:
    def __init__(
        self,
        case: Case,
        factory: ModelFactory,
        logged: Sequence[Exchange] = (),
        recorded: Mapping[str, Mapping[str, str]] = frozendict(),
    ) -> None:
        """A transcript has `logged` exchanges, and perhaps each base's `recorded` responses."""
        require_permissions(case)
        self.case, self.factory, self.model_cache = case, factory, factory.model_cache
        self.decoding = Decoding(case.build_decoding().max_tokens)
        self.encoder = Encoder(case.encoder, factory.model_cache, factory.report)
        self._offline_responses = {prompt: dict(row) for prompt, row in recorded.items()}
        logged = [exchange for exchange in logged if exchange.query.is_passive]
        self.transcript_prompt_count = len({exchange.query.text for exchange in logged})
        if case.is_offline:
            self.queries = prepared = list({e.query.text: e.query for e in logged}.values())
            if len(prepared) > MAX_TRANSCRIPT_PROMPTS and not all(
                base.is_offline for base in case.bases
            ):
                order = rank_by_novelty([(e.query.text, e.response.text) for e in logged])
                best = {logged[n].query.text: logged[n].query for n in order}
                self.queries = prepared = list(best.values())[:MAX_TRANSCRIPT_PROMPTS]
        else:
            self.queries = load_case_queries(case)
            prepared = self.queries[: case.budget]
        self.prepared_prompts = [query.text for query in prepared]
        self._prepared_prompt_set = set(self.prepared_prompts)
        self.query_diversity = compute_diversity(prepared)
        self.bases = list(map(factory.open_model, case.bases))
        self._responses: dict[str, tuple[Response, ...]] = {}

    @cached_property
    def seed(self) -> int:
        """What secret queries are drawn by. It never leaves this process."""
        seed = load_secret_seed() if self.case.seed is None else self.case.seed
        return int(compute_digest(seed, self.case.prompt_set_id), 16)

    def derive_suspect_seed(self, suspect: str) -> int:
        """Return the seed of the suspect labelled `suspect`. It depends on the index alone."""
        index = [entry.label for entry in self.case.suspects].index(suspect)
        return int(compute_digest("suspect", self.seed, index), 16)

    @cached_property
    def references(self) -> list[Model]:
        """Those that the case names."""
        return list(map(self.factory.open_model, self.case.references))

    def has_all_responses(self, prompt: str) -> bool:
        """Whether every base has a response to this prompt, or can give one."""
        row = self._offline_responses.get(prompt, {})
        asked = not self.case.is_offline or prompt in self._prepared_prompt_set
        return all(e.label in row or (asked and not e.is_offline) for e in self.case.bases)

    def list_unanswered_prompts(self, base: Model, prompts: Sequence[str]) -> list[str]:
        if isinstance(base, OfflineModel):
            return []
        fresh = (prompt for prompt in prompts if prompt not in self._responses)
        return [
            prompt for prompt in fresh if base.name not in self._offline_responses.get(prompt, {})
        ]

    def responses(self, prompts: Sequence[str]) -> list[tuple[Response, ...]]:
        """Every base's response to each prompt, all covered. Each base is loaded at most once."""
        if missing := [prompt for prompt in prompts if prompt not in self._responses]:
            columns = [self._collect_base_responses(base, missing).values() for base in self.bases]
            self._responses.update(
                zip(dict.fromkeys(missing), zip(*columns, strict=True), strict=True)
            )
        return [self._responses[prompt] for prompt in prompts]

    def collect_documents(self, prompts: Sequence[str]) -> list[list[str]]:
        """Each base's texts: its responses to these prompts, and all that was recorded of it."""
        if not self.case.is_offline:
            return [
                [r.text for r in column] for column in zip(*self.responses(prompts), strict=True)
            ]
        everything = list(dict.fromkeys([*prompts, *self._offline_responses]))
        asked, documents = set(prompts), []
        for base in self.bases:
            own = [p for p in everything if p in asked or base.name in self._offline_responses[p]]
            documents.append(
                [response.text for response in self._collect_base_responses(base, own).values()]
            )
        return documents

    def collect_documents_in_steps(
        self, prompts: Sequence[str]
    ) -> ProgressGenerator[list[list[str]]]:
        for base in self.bases:
            yield from self._generate_in_steps(base, self.list_unanswered_prompts(base, prompts))
        return self.collect_documents(prompts)

    def collect_training_texts(self, fillers: bool) -> ProgressGenerator[list[list[str]]]:
        """Each base's texts, then perhaps the fillers'. The paper uses the asked queries alone."""
        bank = [query.text for query in self.queries[:MAX_TRAINING_RESPONSES]]
        prompts = bank if self.case.recipe == "quick" else self.prepared_prompts
        groups = [
            texts[:MAX_TRAINING_RESPONSES]
            for texts in (yield from self.collect_documents_in_steps(prompts))
        ]
        for model in self.references[:MAX_TRAINING_REFERENCES] if fillers else ():
            yield from self._generate_in_steps(model, bank[:REFERENCE_TRAINING_RESPONSES])
            groups.append(
                [
                    r.text
                    for r in self._generate_responses(model, bank[:REFERENCE_TRAINING_RESPONSES])
                ]
            )
        return groups

    def _generate_in_steps(self, model: Model, prompts: list[str]) -> ProgressGenerator[None]:
        missing = (
            cache.open_response_cache(model, self.decoding).list_missing_keys(prompts)
            if prompts
            else []
        )
        for done in range(0, len(missing), RESPONSES_PER_STEP):
            yield Progress(f"{model.name} is answering the bank", done, len(missing))
            cache.generate_cached_responses(
                model, missing[done : done + RESPONSES_PER_STEP], self.decoding, lambda _: None
            )

    def _collect_base_responses(self, base: Model, prompts: list[str]) -> dict[str, Response]:
        """What was recorded, else what a live base gives, in the order of the prompts."""
        fresh = self.list_unanswered_prompts(base, prompts)
        answers = dict(zip(fresh, self._generate_responses(base, fresh), strict=True))
        for prompt in prompts:
            if base.name in (row := self._offline_responses.get(prompt, {})):
                answers[prompt] = Response(row[base.name])
            elif prompt in self._responses:
                answers[prompt] = self._responses[prompt][self.bases.index(base)]
        return {prompt: answers[prompt] for prompt in prompts if prompt in answers}

    def _generate_responses(self, model: Model, prompts: list[str]) -> list[Response]:
        report = self.factory.report
        return (
            cache.generate_cached_responses(model, prompts, self.decoding, report)
            if prompts
            else []
        )
