"""A transformer's decision on one text, as something to explain."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from voirdire.engine.classifiers.heads import OutputHead
from voirdire.engine.classifiers.inputs import ModelInput, Span
from voirdire.engine.core.errors import BadInput
from voirdire.engine.explain.subject import WORD, Subject

BATCH_TOKENS = 2048
# Gives a decoder's attention cache after these tokens.
PrefixCacheFactory = Callable[[tuple[int, ...]], Any]


class TransformerTarget(Subject):
    """The log-odds of the `target_class` class, by default the predicted one, against a
    `contrast_class` or all.

    With a decoder's `memory`, what comes before the text is not computed again.
    """

    def __init__(
        self,
        head: OutputHead,
        given: ModelInput,
        text: str,
        unit: str,
        absent: int,
        memory: PrefixCacheFactory | None = None,
    ) -> None:
        self.text, self.covered_length = text, given.covered_length
        self._head, self._baseline_token_id = head, absent
        self.is_encoder_decoder = bool(head.network.config.is_encoder_decoder)
        self.spans, owners = _group_tokens_into_units(text, given.spans, unit)
        self._prefix_length = min(given.spans, default=0) if memory else 0
        self._token_ids = torch.tensor(
            given.token_ids[self._prefix_length :], device=head.network.device
        )
        # Fixed tokens belong to one extra unit, which is always present.
        places = range(self._prefix_length, len(given.token_ids))
        self._unit_indices = np.array([owners.get(place, len(self.spans)) for place in places])
        self._prefix_cache = (
            memory(tuple(given.token_ids[: self._prefix_length]))
            if memory and self._prefix_length
            else None
        )
        self.token_count = len(self._token_ids)
        self.batch_size = max(1, BATCH_TOKENS // (self.token_count + self._prefix_length // 8))
        self.target_class = self.predicted_class = int(
            self.compute_logits(np.ones((1, len(self.spans)), bool)).argmax()
        )
        self.contrast_class: int | None = None
        # Whether each class has its own log-odds, as in a multi-label classifier.
        self.is_multi_label = False
        # So many tokens at the end are padding, before which the network decides.
        self.padding_length = 0

    @torch.no_grad()
    def compute_logits(self, present: np.ndarray) -> torch.Tensor:
        batches = self._mask_token_ids(present).split(self.batch_size)
        return torch.cat(
            [self._head(input_ids=ids, **self._build_cache_arguments(len(ids))) for ids in batches]
        )

    def outputs(self, present: np.ndarray) -> np.ndarray:
        return self._compute_log_odds(self.compute_logits(present)).cpu().double().numpy()

    def embed_endpoint(self, present: bool) -> list[torch.Tensor]:
        """The text, or what stands for none of it, by each of the network's tables of tokens."""
        return [table(self._build_endpoint_ids(present)) for table in self._embedding_layers]

    def evaluate_embeddings(
        self, embeddings: Sequence[torch.Tensor], present: np.ndarray
    ) -> torch.Tensor:
        """Some networks read the ids too. A row has the text's if it is `present` at all."""
        ids = torch.cat([self._build_endpoint_ids(row) for row in present])

        def replace_embeddings(
            new: torch.Tensor, _: Any, inputs: Any, old: torch.Tensor
        ) -> torch.Tensor:
            return new.clone() if old.shape == new.shape else old

        with ExitStack() as hooks:
            for table, new in zip(self._embedding_layers, embeddings, strict=True):
                hooks.enter_context(table.register_forward_hook(partial(replace_embeddings, new)))
            return self._compute_log_odds(
                self._head(input_ids=ids, **self._build_cache_arguments(len(ids)))
            )

    @torch.no_grad()
    def compute_padding_offset(self) -> np.ndarray:
        """Each unit's part in the change from no text to the path's start, which padding makes."""
        by_token = torch.zeros(self.token_count)
        if self.padding_length:
            start = self._compute_log_odds(
                self._head(input_ids=self._build_endpoint_ids(False))
            ).item()
            bare = self.outputs(np.zeros((1, len(self.spans)), bool))[0]
            by_token[-self.padding_length :] = (start - bare) / self.padding_length
        return self.sum_by_unit(by_token)

    @torch.no_grad()
    def compute_attention(self) -> torch.Tensor:
        network, position = self._head.network, self._head.position
        usual = network.config._attn_implementation
        network.set_attn_implementation("eager")  # the faster kernels return no weights
        try:
            output = network.base_model(
                self._token_ids[None], output_attentions=True, **self._build_cache_arguments(1)
            )
        finally:
            network.set_attn_implementation(usual)
        layers = [
            a for a in getattr(output, "attentions", None) or () if getattr(a, "ndim", 0) == 4
        ]
        if not layers:
            raise BadInput("This model has no attention weights. Use ig or shapley.")
        weights: torch.Tensor = layers[-1][0].mean(0)
        return (weights.mean(0) if position is None else weights[position])[-self.token_count :]

    def sum_by_unit(self, by_token: torch.Tensor) -> np.ndarray:
        values = by_token.detach().cpu().double().numpy()
        return np.bincount(self._unit_indices, values, len(self.spans) + 1)[:-1]

    def _compute_log_odds(self, logits: torch.Tensor) -> torch.Tensor:
        """A lone output, as of a regression, stands as it is."""
        own = logits[:, self.target_class]
        if self.contrast_class is not None:
            return own - logits[:, self.contrast_class]
        others = torch.cat([logits[:, : self.target_class], logits[:, self.target_class + 1 :]], 1)
        return own - others.logsumexp(1) if others.shape[1] and not self.is_multi_label else own

    @cached_property
    def _embedding_layers(self) -> list[torch.nn.Module]:
        """Gemma 3n and 4 look each token up again for every layer."""
        network = self._head.network
        more = (m for name, m in network.named_modules() if name.endswith("embed_tokens_per_layer"))
        return [network.get_input_embeddings(), *more]

    def _build_endpoint_ids(self, present: bool) -> torch.Tensor:
        """Padding stays, so that the network decides at one place all along the path."""
        ids, read = (
            self._mask_token_ids(np.full((1, len(self.spans)), present)),
            self.token_count - self.padding_length,
        )
        return torch.cat([ids[:, :read], self._token_ids[None, read:]], 1)

    def _mask_token_ids(self, present: np.ndarray) -> torch.Tensor:
        return torch.where(
            self._build_token_mask(present), self._token_ids, self._baseline_token_id
        )

    def _build_token_mask(self, present: np.ndarray) -> torch.Tensor:
        kept = np.pad(present, ((0, 0), (0, 1)), constant_values=True)[:, self._unit_indices]
        return torch.tensor(kept, device=self._token_ids.device)

    def _build_cache_arguments(self, rows: int) -> dict[str, Any]:
        if self._prefix_cache is None:
            return {}
        memory = deepcopy(self._prefix_cache)
        memory.batch_repeat_interleave(rows)
        return {"cache": memory, "use_cache": True}


def require_transformer(subject: Subject, explainer: str) -> TransformerTarget:
    if not isinstance(subject, TransformerTarget):
        raise BadInput(f"{explainer} needs a model's weights. Use shapley for this method.")
    if subject.is_encoder_decoder:
        raise BadInput(f"{explainer} cannot explain an encoder-decoder. Use shapley.")
    return subject


def _group_tokens_into_units(
    text: str, spans: dict[int, Span], unit: str
) -> tuple[list[Span], dict[int, int]]:
    """Join tokens that share a character, or a word. Also gives each token's unit."""
    words = [word.span() for word in WORD.finditer(text)]
    ends = [end for _, end in words]
    units: list[Span] = []
    owners = {}
    for place, (start, end) in spans.items():
        if unit == "word" and text[start:end].strip():
            start += len(text[start:end]) - len(text[start:end].lstrip())
            start = min(start, words[bisect_left(ends, start + 1)][0])
        if units and start < units[-1][1]:
            units[-1] = units[-1][0], max(end, units[-1][1])
        else:
            units.append((start, end))
        owners[place] = len(units) - 1
    return units, owners
