"""Size batches by sequence length and vocabulary, and shrink them when memory runs out."""

from collections.abc import Callable, Iterator, Sequence

from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.models.local.errors import is_out_of_memory, summarize_error
from voirdire.engine.models.local.loader import ModelLoader

# Positions times vocabulary size. A logit and its log-probability take up to 10 bytes: 1.3 GB.
MAX_LOGIT_COUNT = 2**27


class BatchRunner:
    """Runs batches for one model. Each item in a batch needs one row of logits."""

    def __init__(self, source: ModelLoader) -> None:
        self._loader, self._batch_fraction = source, 1.0
        self._max_batch_size = max(1, MAX_LOGIT_COUNT // max(source.vocabulary_size, 1))

    def run[Item](self, items: Sequence[Item], process: Callable[[Sequence[Item]], None]) -> None:
        """Call `process` on consecutive slices of `items`. A call that fails must have no effect.

        Running out of memory halves this and later batches. At one item, it releases other models.
        """
        memory, max_size = self._loader.model_cache, min(len(items), self._max_batch_size)
        while items:
            batch = items[: max(1, round(max_size * self._batch_fraction))]
            try:
                process(batch)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) > 1:
                    self._batch_fraction = len(batch) // 2 / max_size
                elif not memory.release_least_recent(keep_count=1):
                    raise VoirdireError(
                        f"{self._loader.name} ran out of memory on a single input: "
                        f"{summarize_error(error).rstrip('.')}. Lower `memory_gb` to offload more "
                        "of its weights, or use another device."
                    ) from error
            else:
                items = items[len(batch) :]
                continue
            memory.empty_cache()  # only here, since the traceback references the batch's tensors


def group_by_length(lengths: list[int], max_token_count: int) -> Iterator[list[int]]:
    """Indices in groups of similar length, each at most `max_token_count` tokens once padded."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > max_token_count:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
