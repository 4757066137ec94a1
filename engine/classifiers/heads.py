"""Turn a network's output into one logit for each class."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

lazy import torch

LAST_FEED_FORWARD_PATHS = {
    "distilbert": "transformer.layer.{}.ffn",
    **dict.fromkeys(("bert", "roberta"), "encoder.layer.{}.intermediate"),
}


class OutputHead(NamedTuple):
    """A network, and how its output becomes a logit for each class."""

    network: Any
    extract_logits: Callable[..., Any]
    # The position whose state decides; None when it is the mean of them all, and then
    # `extract_logits` also takes each one's weight in that mean.
    position: int | None = 0
    # Whether the network predicts words, which it then does at that position alone.
    is_lm_head: bool = False

    def __call__(self, **inputs: Any) -> torch.Tensor:
        logits: torch.Tensor = self.extract_logits(self.run_network(**inputs))
        return logits.float()

    def run_network(self, **inputs: Any) -> Any:
        path = LAST_FEED_FORWARD_PATHS.get(self.network.config.model_type)
        with ExitStack() as hooks:
            if self.is_lm_head:
                hooks.enter_context(
                    restrict_to_positions(self.network.get_output_embeddings(), self.position)
                )
            if path and self.position is not None:
                # Nothing after it mixes positions, and the residual sum spreads the one result.
                last = path.format(self.network.config.num_hidden_layers - 1)
                layer = self.network.base_model.get_submodule(last)
                hooks.enter_context(restrict_to_positions(layer, self.position))
            return self.network(**inputs, output_hidden_states=self.position is None)


def restrict_to_positions(layer: Any, positions: Any) -> AbstractContextManager[object]:
    """Apply a layer at one position of each row. At all, a vocabulary head is a third of a pass."""
    hook: AbstractContextManager[object] = layer.register_forward_pre_hook(
        lambda _, inputs: inputs[0][range(len(inputs[0])), positions][:, None]
    )
    return hook
