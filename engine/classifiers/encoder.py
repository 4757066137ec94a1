"""A frozen encoder, as a source of features."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

lazy import numpy as np
lazy import torch

from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import Progress
from voirdire.engine.core.filesystem import write_atomically
from voirdire.engine.core.paths import get_cache_directory
from voirdire.engine.core.progress import ProgressGenerator
from voirdire.engine.core.sanitization import replace_surrogates
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.models.local.loader import ModelLoader

MAX_INPUT_TOKENS = 128
BATCH_SIZE = 32


class Encoder(ModelLoader):
    @property
    def network(self) -> Any:
        return self.model_cache.get_or_load(
            f"encoder {self.name}",
            lambda: self.load_network("AutoModel", require_head=False).requires_grad_(False),
        )

    def validate(self) -> None:
        require_single_stack(self)
        super().validate()

    def _iter_batches(self, texts: Sequence[str]) -> Iterator[tuple[list[int], Any]]:
        """Texts of like length together, with their positions."""
        options = {"padding": True, "truncation": True, "max_length": MAX_INPUT_TOKENS}
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        for start in range(0, len(order), BATCH_SIZE):
            places = order[start : start + BATCH_SIZE]
            rows = [replace_surrogates(texts[i]) or " " for i in places]
            yield places, self.tokenizer(rows, return_tensors="pt", **options)

    def compute_features(self, texts: Sequence[str]) -> ProgressGenerator[np.ndarray]:
        rows: dict[int, np.ndarray] = {}
        for places, batch in self._iter_batches(list(map(mark_newlines, texts))):
            batch = batch.to(self.network.device)
            layers = self.network(**batch, output_hidden_states=True).hidden_states
            features = pool_hidden_states(layers, batch.attention_mask).cpu().numpy()
            rows.update(zip(places, features, strict=True))
            yield Progress("Training the classifiers", len(rows), len(texts))
        return np.array([rows[i] for i in range(len(texts))])

    def load_or_compute_features(self, texts: Sequence[str]) -> ProgressGenerator[np.ndarray]:
        path = get_cache_directory() / f"{compute_digest('features', self.cache_key, texts)}.npy"
        if not path.exists():
            np.save(content := io.BytesIO(), (yield from self.compute_features(texts)))
            write_atomically(path, content.getvalue())
        return np.array(np.load(path))


def require_single_stack(source: ModelLoader) -> None:
    if source.config.is_encoder_decoder:
        raise BadInput(
            f"{source.name} is an encoder-decoder, so no classifier can be trained on it."
        )


def mark_newlines(text: str) -> str:
    """Most encoders drop line breaks, which are among a model's plainest habits."""
    return text.replace("\n", "¶")


def pool_hidden_states(layers: Sequence[torch.Tensor], mask: torch.Tensor) -> torch.Tensor:
    """Each text's mean token in the first, middle and last layers: spelling, style and sense."""
    states = torch.cat([layers[0], layers[len(layers) // 2], layers[-1]], -1)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)
