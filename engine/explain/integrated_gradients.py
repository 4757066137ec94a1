"""Integrated Gradients on the embeddings, from the text with every token masked.

The output changes in a few short stretches of the path. Steps go where the gradients so far fail
to account for its change, which takes a third as many as a fixed rule.
"""

from collections.abc import Iterator

import numpy as np
import torch
from captum.attr import Saliency
from scipy.interpolate import CubicSpline

from voirdire.engine.core.errors import BadInput, get_first_line
from voirdire.engine.explain.subject import Scores, Subject
from voirdire.engine.explain.transformer_target import TransformerTarget, require_transformer

MAX_STEPS = 129
# A pass over the weights costs as much for a few tokens as for this many.
TOKENS_PER_ROUND = 64
# The remainder that will do, as a part of the change in output, and in nats.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 0.015, 0.002
# Misses in different stretches cancel by luck, so their sizes are limited too.
TOTAL_ERROR_TOLERANCE = 0.1


def compute_integrated_gradients(subject: Subject) -> Iterator[Scores]:
    network, before = require_transformer(subject, "ig"), None
    a_round = min(max(2, TOKENS_PER_ROUND // network.token_count), 4)
    # A short text starts with more steps, which saves it a round.
    fresh, known = np.linspace(0, 1, 4 * a_round - 3), dict[float, np.ndarray]()
    step = network.compute_padding_offset()
    while len(known) < MAX_STEPS:
        known.update(zip(fresh, _iter_path_gradients(network, fresh), strict=True))
        places = np.array(sorted(known))
        table = np.array([known[place] for place in places])
        parts = np.diff(CubicSpline(places, table[:, 1:]).antiderivative()(places), axis=0)
        values, misses = step + parts.sum(0), np.diff(table[:, 0]) - parts.sum(1)
        change, remainder = abs(table[-1, 0] - table[0, 0]), float(misses.sum())
        yield Scores(values, None if before is None else np.abs(values - before), remainder)
        complete = abs(remainder) <= max(RELATIVE_TOLERANCE * change, ABSOLUTE_TOLERANCE)
        if complete and np.abs(misses).sum() <= TOTAL_ERROR_TOLERANCE * max(change, 1):
            return
        worst = np.argsort(-np.abs(misses))[: max(a_round, len(places) // 8)]
        fresh, before = (places[worst] + places[worst + 1]) / 2, values


def _iter_path_gradients(subject: TransformerTarget, places: np.ndarray) -> Iterator[np.ndarray]:
    """At each place on the path: the output, then each unit's part in its slope."""
    ends = list(zip(subject.embed_endpoint(False), subject.embed_endpoint(True), strict=True))
    outputs: list[torch.Tensor] = []

    def forward(*embeddings: torch.Tensor) -> torch.Tensor:
        outputs.append(subject.evaluate_embeddings(embeddings, (batch > 0).cpu().numpy()))
        return outputs[-1]

    for batch in ends[0][0].new_tensor(places).split(max(1, subject.batch_size // 4)):
        points = tuple(a.lerp(b, batch[:, None, None]).requires_grad_() for a, b in ends)
        try:
            gradients = Saliency(forward).attribute(points, abs=False)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise BadInput(f"ig cannot follow this model: {get_first_line(error)}") from error
        slopes = torch.cat(
            [g * (b - a) for g, (a, b) in zip(gradients, ends, strict=True)], -1
        ).sum(-1)
        for output, slope in zip(outputs.pop().tolist(), slopes, strict=True):
            yield np.array([output, *subject.sum_by_unit(slope)])
