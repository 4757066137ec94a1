"""Put the explainers to the test on one labelled example."""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from voirdire.engine.classifiers.inputs import Span
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.explain.metrics import build_deletion_masks
from voirdire.engine.explain.subject import Explainer
from voirdire.engine.explain.transformer_target import TransformerTarget
from voirdire.engine.records import RANDOM_BASELINE, ExplainerTrial


def run_trial(
    subject: TransformerTarget,
    label: int,
    explainers: Mapping[str, Explainer],
    rationale: Sequence[Span] = (),
    columns: Sequence[int] = (),
) -> ExplainerTrial:
    """Explain the prediction, then see what is predicted as the top units are masked.

    For a decoder, `columns` are the tokens that stand for the classes.
    """
    size, chance = (
        len(subject.spans),
        np.random.default_rng(int(compute_digest(subject.text), 16)),
    )
    scores = {
        name: deque(explainer(subject), 1)[0].values.round(5) if size else np.zeros(0)
        for name, explainer in explainers.items()
    }
    orders = scores | {RANDOM_BASELINE: chance.random(size)}
    present = np.concatenate([build_deletion_masks(values) for values in orders.values()])
    distinct, places = np.unique(present, axis=0, return_inverse=True)
    logits = subject.compute_logits(distinct)[:, list(columns) or slice(None)]
    picks = logits.argmax(1).cpu().numpy()[places].reshape(len(orders), -1)
    return ExplainerTrial(
        subject.text,
        label,
        tuple(subject.spans),
        tuple(any(a < end and start < b for a, b in rationale) for start, end in subject.spans),
        {name: tuple(values.tolist()) for name, values in scores.items()},
        dict(zip(orders, map(tuple, picks.tolist()), strict=True)),
    )
