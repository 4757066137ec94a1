"""A model on this machine, from a Hub id or a folder. Weights load only when they are needed."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from msgspec.structs import replace
lazy import numpy as np
lazy import torch

from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import ProgressCallback
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.models.cache import DiskCache
from voirdire.engine.models.local.causal_lm_loader import CausalLMLoader
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.protocol import (
    Capability,
    Model,
    ScoringRequest,
    TokenLogprob,
    TokenPosition,
)
from voirdire.engine.records import (
    Decoding,
    EndpointCapabilities,
    Mode,
    ModelIdentity,
    Query,
    Response,
)
lazy from voirdire.engine.models.local.inference import InferenceEngine

# Stored fingerprints are of the files and this number, whatever precision the model runs in.
CONTENT_HASH_VERSION = 4


class LocalModel:
    max_concurrency = 32

    def __init__(
        self, entry: ModelConfig, memory: ModelCache, report: ProgressCallback, trusted: bool
    ) -> None:
        self.name, self._model_cache = entry.label, memory
        self.loader = CausalLMLoader(entry.model, memory, report, self.name, trusted)
        self.checkpoint = self.loader.checkpoint
        # As a suspect, it can be held to what a vendor's chat API would allow.
        self.endpoint_capabilities = (
            EndpointCapabilities(continues=False, chat=True)
            if entry.chat_only
            else EndpointCapabilities(logprobs=True)
        )

    @property
    def user_query_mode(self) -> Mode:
        return "chat" if self.loader.tokenizer.chat_template else "completion"

    @property
    def size_bytes(self) -> int:
        """Bytes that the loaded weights take."""
        return self.loader.parameter_count * self._dtype.itemsize

    @property
    def cache_key(self) -> str:
        return compute_digest(self.loader.cache_key, str(self._dtype))

    def detect_capabilities(self) -> frozenset[Capability]:
        self.loader.validate()
        # Only a fast tokenizer says where in the text each token lies.
        scores = self.loader.is_causal and self.loader.tokenizer.is_fast
        return frozenset(Capability if scores else (Capability.GENERATE, Capability.WEIGHTS))

    def resolve_identity(self) -> ModelIdentity:
        return self._identity

    def hash_weight_sample(self) -> str:
        """The same for two copies of one model, however each was saved."""
        stored = DiskCache[str](str, "weight samples")
        if (key := self.loader.cache_key) not in stored.values:
            stored.add_values({key: self.load_engine().hash_weight_sample()})
        return stored.values[key]

    def validate_query(self, query: Query) -> None:
        self.loader.validate()
        with self.loader.wrap_load_errors():
            length, context = len(self.loader.encode_prompt(query)), self.loader.context_length
        if length + (wanted := query.decoding.max_tokens) > context:
            raise BadInput(
                f"The query {query.prompt[:30]!r} has {length} tokens. With {wanted} for "
                f"the response it does not fit the {context}-token context of {self.name}."
            )

    def submit(self, queries: Sequence[Query]) -> list[Future[Response]]:
        """Each response names the weights, so that a change of them between runs shows."""
        futures, named = (
            [Future[Response]() for _ in queries],
            self.resolve_identity().content_hash[:12],
        )
        for future, response in zip(
            futures, self.load_engine().generate_responses(queries), strict=True
        ):
            future.set_result(replace(response, model=named))
        return futures

    def generate(self, prompts: Sequence[str], decoding: Decoding) -> list[Response]:
        queries = [Query(prompt, "bank", decoding=decoding) for prompt in prompts]
        for query in queries:
            self.validate_query(query)
        return self.load_engine().generate_responses(queries)

    def score_tokens(self, passages: Sequence[ScoringRequest]) -> list[list[TokenLogprob]]:
        return self.load_engine().score_tokens(passages)

    def compute_logprobs(self, places: Sequence[TokenPosition], tokens: np.ndarray) -> np.ndarray:
        return self.load_engine().compute_logprobs(places, tokens)

    def load_engine(self) -> InferenceEngine:
        return self._model_cache.get_or_load(
            self.checkpoint.model, lambda: InferenceEngine(self.loader, self._dtype)
        )

    def close(self) -> None:
        self._model_cache.release(self.checkpoint.model)

    @property
    def _dtype(self) -> torch.dtype:
        return self._model_cache.select_dtype(self.loader.parameter_count, self.loader.config.dtype)

    @cached_property
    def _identity(self) -> ModelIdentity:
        weights, everything = self.loader.hashes
        revision = self.checkpoint.get_commit_hash()
        fingerprint = compute_digest(everything, CONTENT_HASH_VERSION)
        return ModelIdentity(self.name, fingerprint, weights, revision, self.loader.parameter_count)


def filter_local_models(models: Iterable[Model]) -> list[LocalModel]:
    return [model for model in models if isinstance(model, LocalModel)]


def hash_checkpoints(models: Iterable[Model]) -> None:
    """Hash the files that are on this machine, on every core. Each model's identity needs that."""
    distinct = {model.checkpoint.model: model.checkpoint for model in filter_local_models(models)}
    present = [checkpoint for checkpoint in distinct.values() if checkpoint.find_local_directory()]
    with ThreadPoolExecutor() as pool:
        # A failure is left for the model itself to report.
        for checkpoint in present:
            pool.submit(checkpoint.compute_hashes)
