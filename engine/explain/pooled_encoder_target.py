"""A classifier on the mean of a frozen encoder's tokens, as something to explain."""

from collections.abc import Sequence

import numpy as np
import torch

from voirdire.engine.explain.transformer_target import TransformerTarget

# The weight of an absent token, whose logarithm and slope must be finite.
ABSENT_TOKEN_WEIGHT = 1e-4


class PooledEncoderTarget(TransformerTarget):
    """An absent token is neither attended to nor averaged. IG takes its weight from 0 to 1.

    The head has never seen a mask token, and would take one for a strong sign of some class.
    """

    @torch.no_grad()
    def compute_logits(self, present: np.ndarray) -> torch.Tensor:
        batches = self._build_token_mask(present).split(self.batch_size)
        return torch.cat([self._compute_weighted_logits(kept.float(), kept) for kept in batches])

    def embed_endpoint(self, present: bool) -> list[torch.Tensor]:
        kept = self._build_token_mask(np.full((1, len(self.spans)), present))
        return [kept.float().clamp_min(ABSENT_TOKEN_WEIGHT)[..., None]]

    def evaluate_embeddings(
        self, embeddings: Sequence[torch.Tensor], present: np.ndarray
    ) -> torch.Tensor:
        weights = embeddings[0][..., 0]
        mask = weights.log()[:, None, None].expand(-1, 1, self.token_count, -1)
        return self._compute_log_odds(self._compute_weighted_logits(weights, mask))

    def _compute_weighted_logits(self, weights: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        output = self._head.run_network(
            input_ids=self._token_ids.expand(len(mask), -1), attention_mask=mask
        )
        logits: torch.Tensor = self._head.extract_logits(output, weights)
        return logits.float()
