"""The last layer's attention from the deciding position, averaged over heads."""

from collections.abc import Iterator

from voirdire.engine.explain.subject import Scores, Subject
from voirdire.engine.explain.transformer_target import require_transformer


def compute_attention_scores(subject: Subject) -> Iterator[Scores]:
    network = require_transformer(subject, "attention")
    weights = network.sum_by_unit(network.compute_attention())
    yield Scores(weights / weights.sum())
