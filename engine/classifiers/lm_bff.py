"""Better few-shot fine-tuning (Gao et al., 2021): search for a prompt, and tune under it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from voirdire.engine.classifiers.fine_tuning import (
    ClozePrompt,
    FineTunedClassifier,
    LabelledExamples,
    TrainingSchedule,
)
from voirdire.engine.classifiers.inputs import get_word_token_id
from voirdire.engine.classifiers.templates import search_templates
from voirdire.engine.classifiers.verbalisers import score_verbalisers, search_verbalisers
from voirdire.engine.core.progress import ProgressGenerator
from voirdire.engine.models.local.loader import ModelLoader


class SearchConfig(NamedTuple):
    """The search reads the first `example_count` training examples, and tunes `candidate_count`
    prompts.
    """

    t5: ModelLoader
    beam_width: int
    candidate_count: int
    example_count: int


def search_and_train(
    untrained: Callable[[ClozePrompt], FineTunedClassifier],
    template: str,
    training: LabelledExamples,
    selection: LabelledExamples,
    search: SearchConfig,
    schedule: TrainingSchedule,
) -> ProgressGenerator[FineTunedClassifier]:
    """The model whose prompt does best on `selection`. The words are found under `template`."""
    sample, best, highest = training[: search.example_count], None, -1.0
    prompts = yield from _rank_prompts(untrained(ClozePrompt(template)), sample, search)
    for number, prompt in enumerate(prompts[: search.candidate_count], 1):
        model = untrained(prompt)
        yield from model.train(
            sample, schedule, f"Trying prompt {number} of {search.candidate_count}"
        )
        logits = model.compute_logits([texts for texts, _ in selection])
        if (score := float(score_verbalisers(logits[:, None], _stack_labels(selection)))) > highest:
            best, highest = model, score
    assert best and best.prompt
    if len(sample) < len(training):
        best = untrained(best.prompt)
        yield from best.train(training, schedule, "Training")
    return best


def _rank_prompts(
    model: FineTunedClassifier, sample: LabelledExamples, search: SearchConfig
) -> ProgressGenerator[list[ClozePrompt]]:
    """Each template with the verbaliser that suits it best, by zero-shot accuracy."""
    verbalisers = search_verbalisers(model, sample, search.beam_width)
    columns = torch.tensor(
        [[get_word_token_id(model.tokenizer, w) for w in ws] for ws in verbalisers]
    )
    ranked = []
    for template in (
        yield from search_templates(search.t5, sample, verbalisers[0], search.beam_width)
    ):
        model.prompt = ClozePrompt(template)
        merits = score_verbalisers(
            model.compute_logits([texts for texts, _ in sample])[:, columns], _stack_labels(sample)
        )
        ranked.append((-float(merits.max()), ClozePrompt(template, verbalisers[merits.argmax()])))
    return [prompt for _, prompt in sorted(ranked)]


def _stack_labels(examples: LabelledExamples) -> torch.Tensor:
    return torch.tensor([label for _, label in examples])
