"""Run a transformers model in batches: generating text, and reading passages."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from accelerate.utils import align_module_device
from msgspec.structs import replace

from voirdire.engine.models.local.batching import BatchRunner, group_by_length
from voirdire.engine.models.local.causal_lm_loader import CausalLMLoader
from voirdire.engine.models.local.errors import is_out_of_memory
from voirdire.engine.models.local.model_cache import LARGE_MODEL_PARAMETER_COUNT
from voirdire.engine.models.protocol import (
    MAX_TOP_LOGPROBS,
    ScoringRequest,
    TokenLogprob,
    TokenPosition,
)
from voirdire.engine.records import Decoding, Query, Response

# Tokens in one batch. Generation needs many rows to pay for each pass over the weights.
GENERATION_BATCH_TOKENS = 6144
CPU_SCORING_BATCH_TOKENS = 512
GPU_SCORING_BATCH_TOKENS = 4096
# Nats by which rounding may move a likely token between a shortcut and a plain pass.
FLOAT32_TOLERANCE, HALF_PRECISION_TOLERANCE = 0.003, 0.25
# Of each weight matrix, so many values tell a copy from even the lightest fine-tune.
WEIGHT_SAMPLE_SIZE = 512


class ScoredToken(NamedTuple):
    """A token of a passage. The logits at the token index `position` predict it."""

    request_index: int
    position: int
    span: tuple[int, int]
    token_id: int


class InferenceEngine:
    def __init__(self, source: CausalLMLoader, dtype: torch.dtype) -> None:
        # A bare encoder gets a random head, as in the attribution challenge. It must be repeatable.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = source.load_network(
                source.decoder_class,
                dtype=dtype,
                require_head=not source.is_bare_encoder,
                allow_offload=True,
            )
        if (
            dtype.itemsize < 4
            and source.parameter_count < LARGE_MODEL_PARAMETER_COUNT
            and source.config.dtype != dtype
        ):
            _upcast_head(model.get_output_embeddings())
        self._stop_token_ids = source.get_stop_token_ids(model)
        # Only the stop tokens are kept: the model's own penalties and sampling must not apply.
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=self._stop_token_ids or None, pad_token_id=0
        )
        self.model, self._loader = model.requires_grad_(False), source
        self._device = source.model_cache.device if model.device.type == "meta" else model.device
        # A failed scoring batch says little about the size of a generation batch.
        self._generation_runner, self._scoring_runner = BatchRunner(source), BatchRunner(source)

    @torch.inference_mode()
    def generate_responses(self, queries: Sequence[Query]) -> list[Response]:
        rows, groups = list(map(self._loader.encode_prompt, queries)), defaultdict(list)
        for i, query in enumerate(queries):
            groups[replace(query.decoding, seed=0)].append(i)
        responses = dict[int, Response]()

        def generate_batch(batch: Sequence[int]) -> None:
            if len(batch) > 1 and not self._supports_batching:
                for index in batch:
                    generate_batch([index])
                return
            sampler = _Sampler(
                [queries[i].decoding.seed for i in batch], queries[batch[0]].decoding
            )
            written = self._generate_batch([rows[i] for i in batch], sampler)
            responses.update(zip(batch, written, strict=True))

        for decoding, group in groups.items():
            lengths = [len(rows[i]) + decoding.max_tokens for i in group]
            for indices in group_by_length(lengths, GENERATION_BATCH_TOKENS):
                self._generation_runner.run([group[index] for index in indices], generate_batch)
        return [responses[i] for i in range(len(rows))]

    @torch.inference_mode()
    def score_tokens(self, passages: Sequence[ScoringRequest]) -> list[list[TokenLogprob]]:
        texts, steps = self._loader.token_texts, [list[TokenLogprob]() for _ in passages]

        def append_steps(tokens: Sequence[ScoredToken], logprobs: torch.Tensor) -> None:
            token_ids = torch.tensor([token.token_id for token in tokens], device=logprobs.device)
            actual = logprobs.gather(1, token_ids[:, None])[:, 0].tolist()
            values, likeliest = (part.tolist() for part in logprobs.topk(MAX_TOP_LOGPROBS))
            for token, own, ids, row in zip(tokens, actual, likeliest, values, strict=True):
                step = TokenLogprob(
                    *token.span, round(own, 3), _map_logprobs_to_text(texts, ids, row)
                )
                steps[token.request_index].append(step)

        self._score_requests(passages, append_steps)
        return steps

    @torch.inference_mode()
    def compute_logprobs(self, places: Sequence[TokenPosition], tokens: np.ndarray) -> np.ndarray:
        """The log-probabilities of `tokens` at each place, each of which starts a token."""
        starts = defaultdict(list)
        for text, start in places:
            starts[text].append(start)
        passages = [ScoringRequest(text, 0, frozenset(own)) for text, own in starts.items()]
        rows, columns = {place: n for n, place in enumerate(places)}, torch.as_tensor(tokens)
        table = np.full((len(places), len(tokens)), np.nan, np.float16)

        def fill_rows(scored: Sequence[ScoredToken], logprobs: torch.Tensor) -> None:
            order = [rows[TokenPosition(passages[t.request_index].text, t.span[0])] for t in scored]
            table[order] = logprobs[:, columns.to(logprobs.device)].half().cpu().numpy()

        self._score_requests(passages, fill_rows)
        return table

    def hash_weight_sample(self) -> str:
        """A hash that is the same for any copy of these weights, however it was saved."""
        samples = []
        for module in self.model.modules():
            with align_module_device(module):  # an offloaded weight is fetched for this
                matrices = (p.flatten() for p in module.parameters(False) if p.ndim > 1)
                parts = (
                    m[:: 1 + len(m) // WEIGHT_SAMPLE_SIZE].bfloat16().float() for m in matrices
                )
                samples += [part.cpu().numpy().tobytes() for part in parts]
        # A tied matrix counts once.
        return hashlib.sha256(b"".join(dict.fromkeys(samples))).hexdigest()

    @cached_property
    def _supports_batching(self) -> bool:
        """Whether a padded row in a batch is answered as it is alone. Recurrent models may not."""
        return self._loader.is_causal and self._verify_cached_generation(self._check_sequences)

    @cached_property
    def _supports_kv_cache(self) -> bool:
        """XLNet has no plain pass that writes, so transformers' own way is taken on trust."""
        trusted = not self._loader.is_causal or self._supports_batching
        return trusted or self._verify_cached_generation(self._check_sequences[:1])

    @cached_property
    def _supports_batched_scoring(self) -> bool:
        """Whether one padded pass, with the head where it is needed, predicts each place."""
        short = self._check_sequences[0]
        return self._matches_forward_pass(
            lambda: self._compute_logits_at(self._check_sequences, [(0, len(short) - 1)]), short
        )

    @cached_property
    def _check_sequences(self) -> list[list[int]]:
        return [self._loader.tokenize(text)[0] for text in ("We saw it", "It was a very long way")]

    def _verify_cached_generation(self, rows: list[list[int]]) -> bool:
        seen, token = [], rows[0][-1]

        def force_token(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            seen.append(logits[:1])
            return torch.zeros_like(logits).index_fill_(1, logits.new_tensor([token]).long(), 1)

        def compute_second_step_logits() -> torch.Tensor:
            self._generate_cached(rows, 2, force_token)
            return seen[1]

        return self._matches_forward_pass(compute_second_step_logits, [*rows[0], token])

    def _matches_forward_pass(self, shortcut: Callable[[], torch.Tensor], row: list[int]) -> bool:
        """Whether a shortcut gives the logits that a plain pass gives after this row."""
        try:
            quick = shortcut().float().log_softmax(-1)
        except Exception as error:  # each architecture keeps its state in its own way
            if is_out_of_memory(error):
                raise
            return False
        plain = self._compute_next_logits(row).log_softmax(-1)
        tolerance = (
            FLOAT32_TOLERANCE if self.model.dtype == torch.float32 else HALF_PRECISION_TOLERANCE
        )
        misses = (quick - plain).abs() * plain.exp()
        return bool(misses[~plain.isneginf()].sum() < tolerance)

    def _compute_next_logits(self, row: list[int]) -> torch.Tensor:
        ids = torch.tensor([row], device=self._device)
        logits: torch.Tensor = self.model(input_ids=ids, use_cache=False).logits[:, -1]
        return logits.to(torch.float32, copy=True)  # a view would keep every position's logits

    def _generate_uncached(self, rows: list[list[int]], count: int, choose: Any) -> list[list[int]]:
        (row,), new = rows, list[int]()
        while len(new) < count and not (new and new[-1] in self._stop_token_ids):
            new.append(int(choose(None, self._compute_next_logits(row + new)).argmax()))
        return [new]

    def _generate_cached(self, rows: list[list[int]], count: int, choose: Any) -> list[list[int]]:
        ids, mask = self._pad_rows(rows, "left")
        xlnet = self.model.config.model_type == "xlnet"
        output = self.model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=count,
            do_sample=False,
            logits_processor=[choose],
            **({"use_mems": False} if xlnet else {"use_cache": True}),
        )
        return list(output[:, ids.shape[1] :].tolist())

    def _generate_batch(self, rows: list[list[int]], sampler: _Sampler) -> Iterator[Response]:
        write = self._generate_cached if self._supports_kv_cache else self._generate_uncached
        written = write(rows, sampler.decoding.max_tokens, sampler)
        for n, (row, new) in enumerate(zip(rows, written, strict=True)):
            kept = next(
                (k for k, token in enumerate(new) if token in self._stop_token_ids), len(new)
            )
            yield Response(
                self._loader.decode_continuation(row, new[:kept]),
                len(row) + kept,
                "stop" if kept < len(new) else "length",
                prompt_tokens=len(row),
                completion_tokens=kept,
                logprobs=tuple(
                    self._build_logprob_entry(token, ids[n], values[n])
                    for token, (values, ids) in zip(new[:kept], sampler.top_logprobs, strict=False)
                ),
            )

    def _build_logprob_entry(
        self, token: int, ids: list[int], values: list[float]
    ) -> tuple[str, Any]:
        texts = self._loader.token_texts
        return texts[token] if token < len(texts) else "", _map_logprobs_to_text(texts, ids, values)

    def _score_requests(
        self,
        passages: Sequence[ScoringRequest],
        consume: Callable[[Sequence[ScoredToken], torch.Tensor], None],
    ) -> None:
        """Call `consume` with each batch of tokens and their (token, vocabulary) log-probabilities.

        The tokens of one passage arrive in order. No batch's tensors outlive its call.
        """
        rows, requested = [], []
        for passage_index, (text, start, cuts) in enumerate(passages):
            ids, spans = self._loader.tokenize(text)
            ends = [end for _, end in spans[: self._loader.context_length]]
            own = [
                ScoredToken(passage_index, i - 1, (ends[i - 1], ends[i]), ids[i])
                for i in range(1, len(ends))
                if ends[i] > start and (not cuts or (ends[i - 1] in cuts and ends[i] > ends[i - 1]))
            ]
            requested.append(own)
            rows.append(ids[: own[-1].position + 1] if own else [])

        def score_batch(tokens: Sequence[ScoredToken]) -> None:
            prefixes = {t.request_index: rows[t.request_index][: t.position + 1] for t in tokens}
            row_indices = {passage_index: n for n, passage_index in enumerate(prefixes)}
            own_rows = list(prefixes.values())
            where = [(row_indices[token.request_index], token.position) for token in tokens]
            if self._supports_batched_scoring:
                logits = self._compute_logits_at(own_rows, where)
            else:
                logits = torch.cat(
                    [self._compute_next_logits(own_rows[n][: at + 1]) for n, at in where]
                )
            consume(tokens, logits.log_softmax(-1))

        limit = CPU_SCORING_BATCH_TOKENS if self._device.type == "cpu" else GPU_SCORING_BATCH_TOKENS
        for indices in group_by_length(list(map(len, rows)), limit):
            self._scoring_runner.run([*requested[index] for index in indices], score_batch)

    def _compute_logits_at(
        self, rows: list[list[int]], where: list[tuple[int, int]]
    ) -> torch.Tensor:
        """Run the head only where it is needed; over a large vocabulary it is a third of a pass."""
        ids, mask = self._pad_rows(rows, "right")
        row_of, position = torch.tensor(where).unbind(1)
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][row_of, position][None]):
            logits: torch.Tensor = self.model(ids, attention_mask=mask, use_cache=False).logits[0]
        return logits.float()

    def _pad_rows(self, rows: list[list[int]], side: str) -> tuple[torch.Tensor, torch.Tensor]:
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row) for row in rows], True, padding_value=-1, padding_side=side
        ).to(self._device)
        return ids.clamp_min(0), (ids >= 0).long()


class _Sampler:
    """Sample before the greedy choice, and keep the likeliest tokens if they are wanted.

    Each row has its own stream of chance, so its text does not depend on its batch.
    """

    def __init__(self, seeds: list[int], decoding: Decoding) -> None:
        self.decoding, self.top_logprobs = decoding, list[tuple[Any, Any]]()
        self._rngs = [np.random.default_rng(seed) for seed in seeds]

    def __call__(self, _: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        decoding, size = self.decoding, logits.shape[1]
        if decoding.logprobs:
            top = logits.log_softmax(1).topk(min(decoding.logprobs, size))
            self.top_logprobs.append((top.values.tolist(), top.indices.tolist()))
        if not decoding.temperature:
            return logits
        if decoding.top_k:
            floor = logits.topk(min(decoding.top_k, size)).values[:, -1:]
            logits = logits.masked_fill(logits < floor, -torch.inf)
        totals = (logits / decoding.temperature).softmax(1).cumsum(1)
        draws = totals.new_tensor([[stream.random()] for stream in self._rngs])
        chosen = torch.searchsorted(totals, draws * totals[:, -1:])
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)


def _upcast_head(head: Any) -> None:
    """GPT-2's logits lie near -100, where 16 bits step by a half. So the head gets 32."""
    if not hasattr(head, "_hf_hook"):  # accelerate holds the weights of a head that it has placed
        for name, weight in list(head.named_parameters(recurse=False)):
            setattr(head, name, torch.nn.Parameter(weight.float()))
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())


def _map_logprobs_to_text(
    texts: list[str], ids: list[int], values: list[float]
) -> dict[str, float]:
    """The values come best first, so where tokens read alike the likeliest is kept."""
    top: dict[str, float] = {}
    for token, value in zip(ids, values, strict=True):
        top.setdefault(texts[token] if token < len(texts) else "", round(value, 3))
    return top
