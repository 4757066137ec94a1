"""Name a suspect's tokenizer, mostly from queries that are being asked anyway."""

from functools import cached_property

from voirdire.engine.candidates.lineage import find_catalogue_entry
from voirdire.engine.evidence.protocol import Evidence, History, Weighing
from voirdire.engine.models.local.model import filter_local_models
from voirdire.engine.models.tokenizers import probe_texts
from voirdire.engine.models.tokenizers.registry import TokenizerRegistry
from voirdire.engine.models.tokenizers.signatures import TokenizerAdapter
from voirdire.engine.probes.tokenizer import TokenizerObservations
from voirdire.engine.records import Decoding, Query

UNKNOWN_TOKENIZER = "unknown"
QUERY_RATIONALE = "shows how the suspect's tokenizer splits text"


class TokenizerEvidence(Evidence):
    meaning = "Which tokenizer the suspect has. A child may change it, and strangers may share it."
    is_decisive = False

    def is_applicable(self) -> bool:
        return not self.lineup.case.is_offline

    def uses_query(self, query: Query) -> bool:
        return True

    def propose(self, history: History) -> list[Query]:
        asked = [q for q in (*history.sent, *history.refused) if q.source == self.name]
        answered = sum(a.query.source == self.name for a in history.first)
        clues, route, case = TokenizerObservations(history.first), history.route, self.lineup.case
        # Before any answer, the suspect is a local one, which counts its tokens.
        counted = bool(clues.token_counts) or not history.first
        cut_off = any(answer.response.finish == "length" for answer in history.first)
        if answered < len(asked) or not (counted or cut_off):
            return []
        if clues.is_sufficient and (
            any(self._match_cached_tokenizer(clues)) or self._match_signature(history) is not None
        ):
            return []
        if counted and not asked:
            # It takes the place of a query from the bank, unless the user gave their own.
            kind, decoding = self.name if case.query_files else "bank", case.build_decoding()
            return [
                Query(
                    probe_texts.OPEN_ENDED_PROMPT,
                    kind,
                    self.name,
                    QUERY_RATIONALE,
                    mode=route.raw_mode,
                    decoding=decoding,
                )
            ]
        listed = min(1, case.max_logprobs) * route.logprobs
        decoding = case.build_decoding(Decoding(probe_texts.COPY_TOKEN_LIMIT, logprobs=listed))
        prompts = (
            probe_texts.build_copy_prompt(line, route.raw_mode == "chat")
            for line in probe_texts.PROBE_LINES[1:]
        )
        fresh = [prompt for prompt in prompts if all(prompt != query.prompt for query in asked)]
        return [
            Query(
                prompt,
                self.name,
                self.name,
                QUERY_RATIONALE,
                mode=route.raw_mode,
                decoding=decoding,
            )
            for prompt in fresh[: 1 if counted else None]
        ]

    def weigh(self, history: History) -> Weighing:
        if not (clues := TokenizerObservations(history.first)).is_sufficient:
            return Weighing()
        name, own = self._match_cached_tokenizer(clues)
        if not name and (recorded := self._match_signature(history)) is not None:
            fetched = (
                n for n, t in self._registry.download_tokenizers() if clues.matches_tokenizer(t)
            )
            name = recorded or ("" if own else next(fetched, UNKNOWN_TOKENIZER))
        if not (name or own):
            return Weighing()
        favoured = (
            b.name
            for b in self.lineup.bases
            if b.name in own or self._tokenizer_by_base[b.name] == name
        )
        return Weighing(tokenizer=name or f"that of {own[0]}", favours=tuple(favoured))

    def _match_signature(self, history: History) -> str | None:
        """The one record that fits, or nothing. None while it is too soon to say which."""
        clues = TokenizerObservations(history.first, fixed_prompts_only=True)
        # A file at hand has been tried on more text than its record holds.
        refuted = dict(self._registry.iter_cached_tokenizers(set()))
        fitting = [
            n
            for n, s in self._registry.signatures.items()
            if n not in refuted and clues.matches_tokenizer(s)
        ]
        return "".join(fitting) if clues.is_sufficient and len(fitting) < 2 else None

    def _match_cached_tokenizer(self, clues: TokenizerObservations) -> tuple[str, list[str]]:
        """The catalogue's tokenizer on this machine that fits, and the bases whose own do."""
        tokenizers = (
            (base.name, base.loader.tokenizer) for base in filter_local_models(self.lineup.bases)
        )
        own = [
            n
            for n, t in tokenizers
            if t.is_fast
            and clues.matches_tokenizer(TokenizerAdapter.from_tokenizer(t.backend_tokenizer))
        ]
        files = self._registry.iter_cached_tokenizers(set(self._tokenizer_by_base.values()))
        return next(
            (name for name, tokenizer in files if clues.matches_tokenizer(tokenizer)), ""
        ), own

    @cached_property
    def _tokenizer_by_base(self) -> dict[str, str | None]:
        """The catalogue's name for each base's tokenizer."""
        known = {entry.label: find_catalogue_entry(entry) for entry in self.lineup.case.bases}
        return {base: model.family.tokenizer if model else None for base, model in known.items()}

    @cached_property
    def _registry(self) -> TokenizerRegistry:
        return TokenizerRegistry(self.lineup.factory.report)
