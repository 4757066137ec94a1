"""The ways to train a classifier. Each takes groups of texts, with a class for each group."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

lazy import numpy as np
lazy import safetensors.torch
lazy import torch
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.preprocessing import StandardScaler

from voirdire.engine.classifiers.encoder import (
    MAX_INPUT_TOKENS,
    Encoder,
    mark_newlines,
    pool_hidden_states,
)
from voirdire.engine.classifiers.heads import OutputHead
from voirdire.engine.classifiers.inputs import DEFAULT_TEMPLATE, ModelInput, tokenize_input
from voirdire.engine.core.events import Progress
from voirdire.engine.core.filesystem import write_atomically
from voirdire.engine.core.paths import get_cache_directory
from voirdire.engine.core.progress import ProgressGenerator, run_to_completion
from voirdire.engine.core.serialization import compute_digest
lazy from voirdire.engine.classifiers.fine_tuning import (
    ClozePrompt,
    FineTunedClassifier,
    TrainingSchedule,
)
lazy from voirdire.engine.classifiers.verbalisers import search_verbalisers

TextGroups = Sequence[Sequence[str]]
# For each classifier, the class of each group.
TaskLabels = Sequence[Sequence[int]]
# Features are many and examples few, so the weights are penalised heavily.
L2_PENALTY = 1 / 0.003
EPOCHS, LEARNING_RATE = 3, 5e-5
SEARCH_EXAMPLES_PER_GROUP = 32


class Classifiers(Protocol):
    def compute_logits(self, texts: Sequence[str]) -> np.ndarray:
        """An array of texts by tasks by classes."""

    def prepare_input(self, task: int, text: str) -> tuple[OutputHead, ModelInput]: ...


class LinearHeads:
    """Linear heads on one frozen encoder. Features are stored by group, and so reused."""

    def __init__(self, encoder: Encoder, weights: np.ndarray, biases: np.ndarray) -> None:
        self._encoder, self._weights, self._biases = encoder, weights, biases

    def compute_logits(self, texts: Sequence[str]) -> np.ndarray:
        features = run_to_completion(self._encoder.compute_features(texts))
        logits: np.ndarray = (self._weights @ features.T).transpose(2, 0, 1) + self._biases
        return logits

    def prepare_input(self, task: int, text: str) -> tuple[OutputHead, ModelInput]:
        def apply_head(output: Any, presence: torch.Tensor) -> torch.Tensor:
            features = pool_hidden_states(output.hidden_states, presence)
            weights, biases = map(features.new_tensor, (self._weights[task], self._biases[task]))
            return features @ weights.T + biases

        given = tokenize_input(
            self._encoder.tokenizer, [mark_newlines(text)], ["", ""], MAX_INPUT_TOKENS
        )
        return OutputHead(self._encoder.network, apply_head, None), given


def train_linear_heads(
    encoder: Encoder, groups: TextGroups, tasks: TaskLabels
) -> ProgressGenerator[Classifiers]:
    blocks, weights, biases = [], [], []
    for texts in groups:
        blocks.append((yield from encoder.load_or_compute_features(texts)))
    scaler = StandardScaler()
    features = scaler.fit_transform(np.concatenate(blocks))
    for done, classes in enumerate(tasks):
        yield Progress("Fitting the classifiers", done, len(tasks))
        head = LogisticRegression(alpha=L2_PENALTY, class_weight="balanced", max_iter=500)
        head.fit(features, np.repeat(classes, [len(texts) for texts in groups]))
        # Fold the scaling in, and give a yes-or-no head a logit for each of its classes.
        halves = np.array([-0.5, 0.5]) if len(head.coef_) == 1 else np.ones(len(head.coef_))
        weights.append(halves[:, None] * head.coef_ / scaler.scale_)
        biases.append(halves * head.intercept_ - weights[-1] @ scaler.mean_)
    return LinearHeads(encoder, np.array(weights), np.array(biases))


class FineTunedClassifiers:
    """A whole model for each task."""

    def __init__(self, models: list[FineTunedClassifier]) -> None:
        self._models = models

    def compute_logits(self, texts: Sequence[str]) -> np.ndarray:
        return np.stack(
            [model.compute_logits([[text] for text in texts]) for model in self._models], 1
        )

    def prepare_input(self, task: int, text: str) -> tuple[OutputHead, ModelInput]:
        return self._models[task].prepare_input([text])


def train_full_models(
    prompted: bool, encoder: Encoder, groups: TextGroups, tasks: TaskLabels
) -> ProgressGenerator[Classifiers]:
    """Tune every weight. A base's name is no word, so a prompt's words are searched for."""

    models = []
    for number, classes in enumerate(tasks, 1):
        model = FineTunedClassifier(
            encoder,
            max(classes) + 1,
            ClozePrompt(DEFAULT_TEMPLATE) if prompted else None,
            MAX_INPUT_TOKENS,
        )
        labelled = [[([t], c) for t in texts] for texts, c in zip(groups, classes, strict=True)]
        if prompted:
            sample = [
                example for group in labelled for example in group[:SEARCH_EXAMPLES_PER_GROUP]
            ]
            model.prompt = ClozePrompt(DEFAULT_TEMPLATE, search_verbalisers(model, sample, 1)[0])
        name = compute_digest(model.prompt or "fine-tuned", encoder.cache_key, groups, classes)
        if (path := get_cache_directory() / f"{name}.safetensors").exists():
            model.network.load_state_dict(safetensors.torch.load_file(path))
        else:
            examples = [example for group in labelled for example in group]
            task = f"Fine-tuning classifier {number} of {len(tasks)}"
            yield from model.train(examples, TrainingSchedule(LEARNING_RATE, EPOCHS), task)
            # Copies, since tied weights cannot be saved.
            weights = {key: tensor.clone() for key, tensor in model.network.state_dict().items()}
            write_atomically(path, safetensors.torch.save(weights))
        models.append(model)
    return FineTunedClassifiers(models)


RECIPES: dict[str, Callable[[Encoder, TextGroups, TaskLabels], ProgressGenerator[Classifiers]]] = {
    "quick": train_linear_heads,
    "paper": partial(train_full_models, False),
    "prompt": partial(train_full_models, True),
}
