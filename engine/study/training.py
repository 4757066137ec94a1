"""Train each kind of model on a cell's examples, and make its decisions fit to be explained."""

import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from voirdire.engine.classifiers import lm_bff
from voirdire.engine.classifiers.fine_tuning import (
    ClozePrompt,
    FineTunedClassifier,
    LabelledExamples,
    TrainingSchedule,
)
from voirdire.engine.classifiers.inputs import get_baseline_token_id, get_word_token_id
from voirdire.engine.classifiers.verbalisers import search_verbalisers
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.progress import ProgressGenerator
from voirdire.engine.explain.huggingface_model import ExplainOptions, HuggingFaceModel
from voirdire.engine.explain.transformer_target import TransformerTarget
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.study.data import Example
from voirdire.engine.study.grid import CellPlan
from voirdire.engine.study.prompts import build_few_shot_prefix
from voirdire.engine.study.schema import Study

LEARNING_RATES = {"fine-tuned": 5e-5, "manual": 2e-5, "bitfit": 1e-3, "bff": 2e-5}


class TrainedModel(NamedTuple):
    """`prompt` is for people to read. `label_token_ids` are a decoder's tokens for the classes."""

    build_target: Callable[[Example], TransformerTarget]
    prompt: str = ""
    label_token_ids: tuple[int, ...] = ()


def train_cell_model(
    study: Study, plan: CellPlan, source: Callable[[str], ModelLoader]
) -> ProgressGenerator[TrainedModel]:
    pretrained = source(plan.model_config.model)
    if plan.model_config.kind == "decoder":
        return _build_few_shot_model(study, plan, pretrained)
    model = yield from _train_classifier(study, plan, source)

    def build_target(example: Example) -> TransformerTarget:
        text, absent = "\n".join(example.texts), get_baseline_token_id(pretrained.tokenizer)
        return TransformerTarget(*model.prepare_input(example.texts), text, study.unit, absent)

    return TrainedModel(build_target, _format_prompt(model.prompt) if model.prompt else "")


def _train_classifier(
    study: Study, plan: CellPlan, source: Callable[[str], ModelLoader]
) -> ProgressGenerator[FineTunedClassifier]:
    cell, learner, wording, split = plan
    pretrained, rate = source(learner.model), learner.learning_rate or LEARNING_RATES[learner.kind]
    schedule = TrainingSchedule(rate, study.epochs, study.min_steps, learner.kind == "bitfit")
    untrained = partial(
        FineTunedClassifier,
        pretrained,
        len(cell.labels),
        window=pretrained.window_length,
        seed=cell.seed,
    )
    training, selection = (
        [(example.texts, cell.labels.index(example.label)) for example in part]
        for part in split[:2]
    )
    searched = max(learner.search_example_count, len(cell.labels))
    if learner.uses_prompt_search:
        search = lm_bff.SearchConfig(
            source(learner.t5), learner.beam_width, learner.candidate_count, searched
        )
        return (
            yield from lm_bff.search_and_train(
                untrained, wording.template, training, selection, search, schedule
            )
        )
    model = untrained(None if learner.kind == "fine-tuned" else ClozePrompt(wording.template))
    if model.prompt:
        model.prompt = ClozePrompt(
            wording.template, _select_label_words(plan, model, training[:searched])
        )
    yield from model.train(training, schedule, "Training")
    return model


def _select_label_words(
    plan: CellPlan, model: FineTunedClassifier, training: LabelledExamples
) -> tuple[str, ...]:
    """The words given; else the labels, if each is one token; else words that are searched for."""
    labels, given = plan.cell.labels, plan.prompt.label_words
    if given:
        return tuple(given[label] for label in labels)
    with suppress(BadInput):
        if len({get_word_token_id(model.tokenizer, label) for label in labels}) == len(labels):
            return labels
    return search_verbalisers(model, training, 1)[0]


def _build_few_shot_model(study: Study, plan: CellPlan, pretrained: ModelLoader) -> TrainedModel:
    if pretrained.head_type != "CausalLM":
        raise BadInput(f"{pretrained.name} is not a decoder.")
    cell, _, wording, split = plan
    # Shuffled, or the model would learn that the classes come in turn.
    prefix = build_few_shot_prefix(
        wording, random.Random(cell.seed).sample(split.training, cell.training_size)
    )
    words = tuple(wording.label_words.get(label, label) for label in cell.labels)
    columns = tuple(get_word_token_id(pretrained.tokenizer, word) for word in words)
    model = HuggingFaceModel(pretrained)

    def build_target(example: Example) -> TransformerTarget:
        text, second, *_ = *example.texts, None
        question = ExplainOptions(str(text), study.unit, wording.template, words)
        return model.build_target(question._replace(second=second, prefix=prefix))

    return TrainedModel(build_target, _format_prompt(ClozePrompt(wording.template, words)), columns)


def _format_prompt(prompt: ClozePrompt) -> str:
    return f"{prompt.template} · {'/'.join(prompt.label_words)}"
