"""A whole network as a classifier: by a new head, or by the word that it puts at a mask."""

import math
from collections.abc import Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import torch
import transformers

from voirdire.engine.classifiers.encoder import BATCH_SIZE, require_single_stack
from voirdire.engine.classifiers.heads import OutputHead, restrict_to_positions
from voirdire.engine.classifiers.inputs import (
    ModelInput,
    find_mask_position,
    get_word_token_id,
    split_template,
    tokenize_input,
)
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import Progress
from voirdire.engine.core.progress import ProgressGenerator
from voirdire.engine.models.local.loader import ModelLoader

TRAINING_BATCH_SIZE = 16
# One text, or a pair.
Texts = Sequence[str]
LabelledExamples = Sequence[tuple[Texts, int]]


class ClozePrompt(NamedTuple):
    """A template that holds a mask, and the word that stands for each class."""

    template: str
    label_words: tuple[str, ...] = ()


class TrainingSchedule(NamedTuple):
    learning_rate: float
    epochs: int
    min_steps: int = 0
    biases_only: bool = False

    def count_steps(self, examples: int) -> int:
        return max(self.min_steps, self.epochs * math.ceil(examples / TRAINING_BATCH_SIZE))


class FineTunedClassifier:
    """Without a prompt, it has a new head for `classes`."""

    def __init__(
        self,
        pretrained: ModelLoader,
        classes: int,
        prompt: ClozePrompt | None,
        window: int,
        seed: int = 0,
    ) -> None:
        require_single_stack(pretrained)
        self.prompt, self.tokenizer = prompt, pretrained.tokenizer
        self._window, self._seed = min(window, pretrained.window_length), seed
        if prompt and pretrained.head_type != "MaskedLM":
            raise BadInput(
                f"{pretrained.name} is not a masked model, so it cannot fill in a prompt."
            )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            if prompt:
                network = pretrained.load_network("AutoModelForMaskedLM")
            else:
                network = pretrained.load_network(
                    "AutoModelForSequenceClassification", require_head=False, label_count=classes
                )
        self.network = network.requires_grad_(False)

    def prepare_input(self, texts: Texts) -> tuple[OutputHead, ModelInput]:
        given = self._tokenize_texts(texts)
        if not self.prompt:
            return OutputHead(
                self.network, lambda out: out.logits, get_pooling_position(self.network)
            ), given
        place, columns = find_mask_position(self.tokenizer, given), self._get_label_token_ids()
        return OutputHead(self.network, lambda out: out.logits[:, 0, columns], place, True), given

    def compute_logits(self, rows: Sequence[Texts]) -> torch.Tensor:
        """Under a prompt that has no words, there is one for every token."""
        order = torch.tensor([sum(map(len, texts)) for texts in rows]).argsort(stable=True)
        batches = [
            self._compute_batch_logits([rows[i] for i in places])
            for places in order.split(BATCH_SIZE)
        ]
        return torch.cat(batches).cpu()[order.argsort()]

    def train(
        self, examples: LabelledExamples, schedule: TrainingSchedule, task: str
    ) -> ProgressGenerator[None]:
        for name, weights in self.network.named_parameters():
            weights.requires_grad_(name.endswith("bias") or not schedule.biases_only)
        trained = [weights for weights in self.network.parameters() if weights.requires_grad]
        total = schedule.count_steps(len(examples))
        optimiser = torch.optim.AdamW(trained, schedule.learning_rate, fused=True)
        decay = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, total)
        shuffler = torch.Generator().manual_seed(self._seed)
        orders = (torch.randperm(len(examples), generator=shuffler) for _ in count())
        batches = (places for order in orders for places in order.split(TRAINING_BATCH_SIZE))
        self.network.train()
        for done, places in enumerate(islice(batches, total)):
            yield Progress(task, done, total)
            rows, labels = zip(*(examples[i] for i in places), strict=True)
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(self._seed * total + done)  # for dropout, whatever ran between
                logits = self._compute_batch_logits(rows)
            wanted = torch.tensor(labels, device=logits.device)
            torch.nn.functional.cross_entropy(logits, wanted).backward()
            optimiser.step()
            decay.step()
            optimiser.zero_grad()
        self.network.eval().requires_grad_(False)

    def _tokenize_texts(self, texts: Texts) -> ModelInput:
        separator = f" {self.tokenizer.sep_token or self.tokenizer.eos_token} "
        plain = ["", *[separator] * (len(texts) - 1), ""]
        fixed = split_template(self.prompt.template, len(texts)) if self.prompt else plain
        given = tokenize_input(self.tokenizer, texts, fixed, self._window)
        return given._replace(token_ids=given.token_ids or [self.tokenizer.pad_token_id])

    def _get_label_token_ids(self) -> Any:
        words = self.prompt.label_words if self.prompt else ()
        return [get_word_token_id(self.tokenizer, word) for word in words] or slice(None)

    def _compute_batch_logits(self, rows: Sequence[Texts]) -> torch.Tensor:
        inputs = [self._tokenize_texts(texts) for texts in rows]
        batch = self.tokenizer.pad(
            {"input_ids": [given.token_ids for given in inputs]},
            padding_side="right",
            return_tensors="pt",
        ).to(self.network.device)
        if not self.prompt:
            return torch.as_tensor(self.network(**batch).logits)
        places = [find_mask_position(self.tokenizer, given) for given in inputs]
        with restrict_to_positions(self.network.get_output_embeddings(), places):
            return torch.as_tensor(self.network(**batch).logits[:, 0, self._get_label_token_ids()])


def get_pooling_position(network: Any) -> int:
    """Under a classifier's head, an encoder decides at its first token, a decoder at its last."""
    return 0 if type(network.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else -1
