"""Search for the words that stand for the classes at a mask (Gao et al., 2021)."""

import torch

from voirdire.engine.classifiers.fine_tuning import FineTunedClassifier, LabelledExamples
from voirdire.engine.classifiers.inputs import tokenize_word
from voirdire.engine.core.errors import BadInput

CANDIDATE_WORD_COUNT = 50
# Wide enough to try every combination for two classes and, for three, all but the worst pairs.
BEAM_WIDTH = 1000
MAX_SCANNED_TOKENS = 2000


def search_verbalisers(
    model: FineTunedClassifier, examples: LabelledExamples, count: int
) -> list[tuple[str, ...]]:
    """The best combinations of each class's likeliest fillers, by zero-shot accuracy.

    The model's prompt must have no words yet.
    """
    logprobs = model.compute_logits([texts for texts, _ in examples]).log_softmax(1)
    labels = torch.tensor([label for _, label in examples])
    beam, names = torch.zeros((1, 0), dtype=torch.long), dict[int, str]()
    for label in range(int(labels.max()) + 1):
        fillers = _select_whole_words(model, logprobs[labels == label].sum(0))
        names |= fillers
        new = torch.tensor(list(fillers)).repeat(len(beam))[:, None]
        beam = beam.repeat_interleave(len(fillers), 0)
        beam = torch.cat([beam, new], 1)[(beam != new).all(1)]
        if not len(beam):
            raise BadInput("The model has too few whole words to stand for the classes.")
        seen = labels <= label
        logits, wanted = logprobs[seen], labels[seen]
        merits = torch.cat(
            [score_verbalisers(logits[:, part], wanted) for part in beam.split(BEAM_WIDTH)]
        )
        beam = beam[merits.argsort(descending=True, stable=True)[:BEAM_WIDTH]]
    return [tuple(names[token] for token in row) for row in beam[:count].tolist()]


def score_verbalisers(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """For logits by example, candidate and class: the count right, with likelihood for ties."""
    right = (logits.argmax(2) == labels[:, None]).sum(0)
    return right + 0.99 * logits.log_softmax(2)[range(len(labels)), :, labels].mean(0).exp()


def _select_whole_words(model: FineTunedClassifier, likelihoods: torch.Tensor) -> dict[int, str]:
    """The likeliest tokens that read as themselves when they are written out."""
    tokenizer, words = model.tokenizer, dict[int, str]()
    for token in likelihoods.argsort(descending=True)[:MAX_SCANNED_TOKENS].tolist():
        word = tokenizer.decode([token]).strip()
        if word.isalpha() and tokenize_word(tokenizer, word) == [token]:
            words[token] = word
        if len(words) == CANDIDATE_WORD_COUNT:
            break
    return words
