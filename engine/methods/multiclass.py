"""Algorithm 3 of the paper: one classifier with a class for each base."""

lazy import numpy as np

from voirdire.engine.classifiers.training import TaskLabels
from voirdire.engine.methods.classifier import ClassifierMethod
from voirdire.engine.methods.method import BaseScores


class Multiclass(ClassifierMethod):
    meaning = "Mean logit from a classifier trained on the bases' responses; higher is closer."
    score_range = (-1.5, 1.5)

    def build_task_labels(self, groups: int) -> TaskLabels:
        return [list(range(groups))]

    def get_task_classes(self, base: int, rival: int | None) -> tuple[int, int, int | None]:
        return 0, base, rival

    def convert_logits(self, logits: np.ndarray) -> BaseScores:
        return tuple(logits[0].tolist())
