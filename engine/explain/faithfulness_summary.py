"""What the explainers' trials on one classifier say about which to believe."""

from collections.abc import Sequence

from voirdire.engine.explain import metrics
from voirdire.engine.records import RANDOM_BASELINE, ExplainerTrial


class FaithfulnessSummary:
    def __init__(self, trials: Sequence[ExplainerTrial]) -> None:
        draws = {
            name: metrics.bootstrap_faithfulness(trials, name)
            for name in trials[0].masked_predictions
        }
        self.areas = {name: metrics.compute_interval(found) for name, found in draws.items()}
        self.curves = {
            name: tuple(metrics.bootstrap_f1_curves(trials, name)[0].tolist()) for name in draws
        }
        beating = [
            name
            for name in draws
            if metrics.compute_interval(draws[name] - draws[RANDOM_BASELINE]).high < 0
        ]
        beating.sort(key=lambda name: draws[name][0])
        finding = (
            f"these clearly beat random order, the most faithful first: {', '.join(beating)}"
            if beating
            else "no explainer clearly beats random order"
        )
        self.conclusion = f"On {len(trials)} of the bases' responses, {finding}."
