"""Turn a suspect's text into choices: at each place, its token among others, by every model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, batched, pairwise
from typing import NamedTuple

import numpy as np

from voirdire.engine.core.events import Progress, ProgressCallback
from voirdire.engine.core.sanitization import replace_surrogates
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.core.token_alignment import align_logprobs
from voirdire.engine.models.local.causal_lm_loader import CausalLMLoader
from voirdire.engine.models.local.model import LocalModel
from voirdire.engine.models.protocol import ScoringRequest, TokenPosition
from voirdire.engine.records import Answer, Response

# Tokens kept at each place. More did not change the estimates.
ALTERNATIVE_COUNT = 128
# Where the models together are surer than this, in nats, the place tests knowledge and not quirks.
MIN_ENTROPY = 4.0
# Places read at once. Each takes two bytes for every shared token and model until it is sampled.
POSITION_BATCH_SIZE = 1024
# Past this much of a response, a server has ignored the limit on its length.
MAX_RESPONSE_CHARACTERS = 1000
# A list of log-probabilities shorter than this says no more than the chosen token does.
MIN_TOP_LOGPROB_COUNT = 3
PADDING_LOG_WEIGHT = -1e4
Span = tuple[int, int]
# For each token, the tokens that have followed it.
SeenBigrams = defaultdict[str, set[str]]


class ChoiceSet(NamedTuple):
    """One place in a response. Each array has a row for each of ALTERNATIVE_COUNT tokens.

    `features` has a column for each model's log-probability, then the traits of the token.
    `log_sampling_weights` undo the sampling of the tokens. `target_weights` sums to the weight of
    the suspect's pick.
    """

    span: Span
    features: np.ndarray
    log_sampling_weights: np.ndarray
    target_weights: np.ndarray
    entropy: float


class CandidatePosition(NamedTuple):
    """A place that may become a choice.

    `excluded_tokens` tokens would repeat a pair, so are no options.
    """

    exchange_number: int
    position: TokenPosition
    span: Span
    token: str
    context_tokens: frozenset[str]
    excluded_tokens: frozenset[str]
    top_logprobs: dict[str, float]
    # In a log: how many of the suspect's other responses use each token.
    document_frequencies: Mapping[str, int] = frozendict()


class FullLogprobExtractor:
    """Reads each response once with local models, at the places where their tokenizers agree."""

    def __init__(self, models: Sequence[LocalModel], report: ProgressCallback) -> None:
        self._models, self._report = models, report
        self._choice_sets: dict[int, list[ChoiceSet]] = {}
        self._tokens: dict[int, list[str]] = {}

    def extract_choice_sets(
        self, answers: Sequence[Answer], habits: Mapping[int, Mapping[str, int]] = frozendict()
    ) -> dict[int, list[ChoiceSet]]:
        """By each answer's number. A pair of tokens counts only the first time that it is used."""
        fresh = [answer for answer in answers if answer.number not in self._choice_sets]
        pairs: SeenBigrams = defaultdict(set)
        for answer in answers:
            if fresh and answer.number in self._choice_sets:
                _add_bigrams(pairs, self._tokens[answer.number])
        spots = []
        for answer in fresh:
            cuts = [
                _compute_token_spans(model.loader, build_scoring_request(answer).text)
                for model in self._models
            ]
            self._tokens[answer.number], own = find_candidate_positions(answer, cuts, pairs)
            usual = habits.get(answer.number, {})
            spots += [
                s._replace(document_frequencies=usual)
                for s in own
                if s.token in self._shared_vocabulary.index_by_token
            ]
        found: dict[int, list[ChoiceSet]] = {answer.number: [] for answer in fresh}
        for batch in batched(spots, POSITION_BATCH_SIZE, strict=False):
            for spot, choice in zip(batch, self._build_choice_sets(batch), strict=True):
                found[spot.exchange_number] += [choice] if choice else []
        self._choice_sets |= found
        return {answer.number: self._choice_sets[answer.number] for answer in answers}

    @cached_property
    def _shared_vocabulary(self) -> SharedVocabulary:
        texts = (set(model.loader.token_texts) for model in self._models)
        return SharedVocabulary(sorted(set.intersection(*texts) - {""}))

    def _build_choice_sets(self, spots: Sequence[CandidatePosition]) -> Iterator[ChoiceSet | None]:
        places, tables = [spot.position for spot in spots], []
        for done, model in enumerate(self._models):
            self._report(Progress("Reading the responses", done, len(self._models)))
            tables.append(
                model.compute_logprobs(places, self._shared_vocabulary.get_token_ids(model.loader))
            )
        for n, spot in enumerate(spots):
            yield build_choice_set(
                spot, np.array([table[n] for table in tables], np.float32), self._shared_vocabulary
            )


def find_candidate_positions(
    answer: Answer, cuts: list[list[Span]], pairs: SeenBigrams
) -> tuple[list[str], list[CandidatePosition]]:
    """The response's tokens, and its places. `cuts` has each model's, and `pairs` grows."""
    text, start, _ = build_scoring_request(answer)
    agreed, tokens = set(cuts[0]).intersection(*cuts), [text[a:b] for a, b in cuts[0]]
    first = next((i for i, (a, _) in enumerate(cuts[0]) if a >= start), len(tokens))
    # The suspect may copy from the prompt, but other prompts' pairs were not its own.
    copied: SeenBigrams = defaultdict(set)
    _add_bigrams(copied, tokens[:first])
    listed, spots = _index_top_logprobs(answer.response), []
    for i in range(max(1, first), len(tokens)):
        (a, b), before, token = cuts[0][i], tokens[i - 1], tokens[i]
        spent = frozenset(pairs[before] | copied[before])
        pairs[before].add(token)
        if (a, b) in agreed and token not in spent:
            facts = (a - start, b - start), token, frozenset(tokens[:i]), spent
            spots.append(
                CandidatePosition(
                    answer.number, TokenPosition(text, a), *facts, listed.get(a - start, {})
                )
            )
    return tokens[max(0, first - 1) :], spots


class SharedVocabulary:
    def __init__(self, tokens: list[str]) -> None:
        self.tokens, self.index_by_token = tokens, {token: i for i, token in enumerate(tokens)}
        # What a fine-tune changes first, and what tokenizers differ in. None of it is evidence.
        self.nuisance_covariates = np.array(
            [
                (
                    t[0] == " ",
                    "\n" in t,
                    word[:1].isupper(),
                    not word.isalpha(),
                    min(len(word), 10) / 3,
                )
                for t in tokens
                for word in [t.strip()]
            ],
            np.float32,
        )
        self._token_ids_by_loader: dict[CausalLMLoader, np.ndarray] = {}

    def get_token_ids(self, source: CausalLMLoader) -> np.ndarray:
        if source not in self._token_ids_by_loader:
            # Where tokens read alike, the later is the ordinary one and the earlier a raw byte.
            own = {text: token for token, text in enumerate(source.token_texts)}
            self._token_ids_by_loader[source] = np.array([own[token] for token in self.tokens], int)
        return self._token_ids_by_loader[source]

    def list_indices(self, tokens: Iterable[str]) -> list[int]:
        return [self.index_by_token[token] for token in tokens if token in self.index_by_token]


def build_choice_set(
    spot: CandidatePosition,
    rows: np.ndarray,
    vocabulary: SharedVocabulary,
    entropy: float | None = None,
) -> ChoiceSet | None:
    """Keep ALTERNATIVE_COUNT tokens by priority sampling, with known inclusion probabilities."""
    chances = np.nan_to_num(np.exp(rows).mean(0), copy=False)
    chances /= chances.sum() or 1
    if entropy is None:
        entropy = -float(chances @ np.log(chances + 1e-30))
    chances[vocabulary.list_indices(spot.excluded_tokens)] = 0
    if entropy < MIN_ENTROPY or np.count_nonzero(chances) < 2:
        return None
    listed = {
        i: spot.top_logprobs[vocabulary.tokens[i]]
        for i in vocabulary.list_indices(spot.top_logprobs)
        if chances[i]
    }
    chosen = {i: 0.0 for i in vocabulary.list_indices([spot.token]) if chances[i]}
    if not (picks := listed if len(listed) >= MIN_TOP_LOGPROB_COUNT else chosen):
        return None
    # Flatter than the chances themselves, to cover a suspect that samples hot.
    sizes = np.sqrt(chances * np.sqrt(chances))
    draws = np.random.default_rng(
        int(compute_digest(spot.position.text[: spot.position.start]), 16)
    )
    priorities = np.append(
        sizes / (1 - draws.random(len(sizes), np.float32)), np.zeros(ALTERNATIVE_COUNT + 1)
    )
    priorities[list(picks)] = np.inf
    *_, last = order = np.argpartition(-priorities, ALTERNATIVE_COUNT)[: ALTERNATIVE_COUNT + 1]
    kept = np.array([i for i in order[:-1] if priorities[i]])
    offsets = np.where(
        np.isinf(priorities[kept]), 0, np.log(np.maximum(1, priorities[last] / sizes[kept]))
    )
    repeated = np.isin(kept, vocabulary.list_indices(spot.context_tokens))
    usual = np.log1p([spot.document_frequencies.get(vocabulary.tokens[i], 0) for i in kept])
    features = np.column_stack(
        [rows[:, kept].T, vocabulary.nuisance_covariates[kept], repeated, usual]
    )
    target = np.exp([picks.get(i, -np.inf) for i in kept])
    # A list of k tokens told about as much as the square root of k single choices.
    target *= np.sqrt(len(picks)) / target.sum()
    spare = ALTERNATIVE_COUNT - len(kept)
    return ChoiceSet(
        spot.span,
        np.pad(features - features.mean(0), ((0, spare), (0, 0))).astype(np.float32),
        np.pad(offsets, (0, spare), constant_values=PADDING_LOG_WEIGHT).astype(np.float32),
        np.pad(target, (0, spare)).astype(np.float32),
        entropy,
    )


def build_scoring_request(answer: Answer) -> ScoringRequest:
    """Every model gets the same plain context, whatever template the suspect had."""
    context = answer.query.prompt + answer.gap
    return ScoringRequest(
        replace_surrogates(context + answer.response.text[:MAX_RESPONSE_CHARACTERS]),
        len(context),
    )


def _compute_token_spans(source: CausalLMLoader, text: str) -> list[Span]:
    """Each token's span, with the space before it. The tokens of one character have one span."""
    ends = dict.fromkeys(end for _, end in source.tokenize(text)[1][: source.context_length])
    return [(a, b) for a, b in pairwise([0, *ends]) if b > a]


def _add_bigrams(pairs: SeenBigrams, tokens: Sequence[str]) -> None:
    for before, token in pairwise(tokens):
        pairs[before].add(token)


def _index_top_logprobs(response: Response) -> dict[int, dict[str, float]]:
    """Return the suspect's top log-probabilities, by each token's offset in `response.text`."""
    aligned = align_logprobs(response.text, response.logprobs)
    offsets = accumulate((len(token) for token, _ in aligned), initial=0)
    return dict(zip(offsets, (top for _, top in aligned), strict=False))
