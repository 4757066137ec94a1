"""Algorithm 4 of the paper: a yes-or-no classifier for each base, and a vote for each response."""

lazy import numpy as np

from voirdire.engine.classifiers.training import TaskLabels
from voirdire.engine.methods.classifier import ClassifierMethod
from voirdire.engine.methods.method import BaseScores


class OneVsAll(ClassifierMethod):
    meaning = (
        "Share of responses that the base's own classifier claims most strongly, 0 to 1. "
        "There is no pick when the commonest vote is for none."
    )
    score_range = (0.0, 1.0)
    uses_references = True

    def build_task_labels(self, groups: int) -> TaskLabels:
        return [[int(g == base) for g in range(groups)] for base in range(len(self.lineup.bases))]

    def get_task_classes(self, base: int, rival: int | None) -> tuple[int, int, int | None]:
        return base, 1, None

    def convert_logits(self, logits: np.ndarray) -> BaseScores:
        claims = {base: yes for base, (no, yes) in enumerate(logits) if yes > no}
        winner = max(claims, key=claims.__getitem__, default=None)
        return tuple(float(base == winner) for base in range(len(logits)))

    def predict_base(self, scores: BaseScores) -> int | None:
        return super().predict_base(scores) if _has_winning_base(scores) else None

    def is_tied(self, scores: BaseScores) -> bool:
        return _has_winning_base(scores) and super().is_tied(scores)


def _has_winning_base(scores: BaseScores) -> bool:
    """Whether some base has more votes than "none" has."""
    return max(scores) > 1 - sum(scores) + 1e-9
