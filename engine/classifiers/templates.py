"""Search for templates: T5 fills the gaps around the label's word (Gao et al., 2021)."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from voirdire.engine.classifiers.encoder import MAX_INPUT_TOKENS
from voirdire.engine.classifiers.fine_tuning import LabelledExamples
from voirdire.engine.classifiers.inputs import MASK_PLACEHOLDER
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import Progress
from voirdire.engine.core.progress import ProgressGenerator
from voirdire.engine.core.sanitization import replace_surrogates
from voirdire.engine.models.local.loader import ModelLoader

# T5 writes: the first gap's marker, its text, the second's, its text, then the third as a stop.
SENTINEL_TOKENS = ("<extra_id_0>", "<extra_id_1>", "<extra_id_2>")
MASK_WITH_SENTINELS = f"{SENTINEL_TOKENS[0]} {MASK_PLACEHOLDER} {SENTINEL_TOKENS[1]}"
# By the number of texts.
TEMPLATE_PATTERNS = {
    1: (f"{MASK_WITH_SENTINELS} {{text}}", f"{{text}} {MASK_WITH_SENTINELS}"),
    2: (f"{{text}} {MASK_WITH_SENTINELS} {{second}}",),
}
MAX_SPAN_TOKENS = 5


def search_templates(
    t5: ModelLoader, examples: LabelledExamples, words: Sequence[str], width: int
) -> ProgressGenerator[list[str]]:
    """Up to `width` templates of each shape."""
    if t5.tokenizer.convert_tokens_to_ids(SENTINEL_TOKENS[-1]) in (None, t5.tokenizer.unk_token_id):
        raise BadInput(f"{t5.name} is not a T5, so it cannot write templates.")
    network, templates = t5.load_network("AutoModelForSeq2SeqLM").requires_grad_(False), []
    for shape in TEMPLATE_PATTERNS[len(examples[0][0])]:
        sources = [
            _build_t5_input(t5.tokenizer, shape, texts, words[label]) for texts, label in examples
        ]
        for before, after in (yield from _run_beam_search(network, t5.tokenizer, sources, width)):
            filled = shape.replace(SENTINEL_TOKENS[0], before).replace(SENTINEL_TOKENS[1], after)
            templates.append(" ".join(filled.split()))
    return list(dict.fromkeys(templates))


def _build_t5_input(tokenizer: Any, shape: str, texts: Sequence[str], word: str) -> str:
    rows = tokenizer(list(map(replace_surrogates, texts)), add_special_tokens=False).input_ids
    first, last = (tokenizer.decode(ids[:MAX_INPUT_TOKENS]) for ids in (rows[0], rows[-1]))
    return shape.format(text=first, second=last, mask=word)


def _run_beam_search(
    network: Any, tokenizer: Any, sources: list[str], width: int
) -> ProgressGenerator[list[tuple[str, str]]]:
    """One beam for all the sources: a filling's score is its mean log-probability over them."""
    first, second, stop = tokenizer.convert_tokens_to_ids(SENTINEL_TOKENS)
    batch = tokenizer(sources, padding=True, return_tensors="pt").to(network.device)
    states = network.get_encoder()(**batch).last_hidden_state
    start, size = network.config.decoder_start_token_id, len(sources)
    beam, scores, memory = [[start, first]], torch.zeros(1), None
    finished: list[tuple[float, list[int]]] = []
    while beam:
        yield Progress("T5 is writing templates", len(beam[0]) - 2, 2 * MAX_SPAN_TOKENS + 2)
        unread = [row if memory is None else row[-1:] for row in beam]
        output = network(
            encoder_outputs=(states.repeat(len(beam), 1, 1),),
            attention_mask=batch.attention_mask.repeat(len(beam), 1),
            decoder_input_ids=torch.tensor(unread).repeat_interleave(size, 0).to(network.device),
            cache=memory,
            use_cache=True,
        )
        logprobs = output.logits[:, -1].log_softmax(1).unflatten(0, (-1, size)).mean(1).cpu()
        totals = scores[:, None] + logprobs[:, : len(tokenizer)]
        for row, own in zip(beam, totals, strict=True):
            factory, closer = (second, stop) if second in row else (first, second)
            closing, full = float(own[closer]), len(row) - row.index(factory) > MAX_SPAN_TOKENS
            own[slice(None) if full else tokenizer.all_special_ids] = -torch.inf
            if closer == stop:
                finished.append((closing, row))
            else:
                own[closer] = closing
        finished = sorted(finished, reverse=True)[:width]
        scores, places = totals.flatten().topk(width)
        # Scores only fall, so a row behind the last of a full list can never join it.
        alive = scores > (finished[-1][0] if len(finished) == width else -torch.inf)
        parents, tokens = torch.unravel_index(places[alive], totals.shape)
        beam = [[*beam[p], t] for p, t in zip(parents.tolist(), tokens.tolist(), strict=True)]
        scores, memory = scores[alive], output.cache
        memory.reorder_cache((parents[:, None] * size + torch.arange(size)).flatten())
    cut = [(row[2 : row.index(second)], row[row.index(second) + 1 :]) for _, row in finished]
    return [
        (_decode_span(tokenizer, before), _decode_span(tokenizer, after)) for before, after in cut
    ]


def _decode_span(tokenizer: Any, ids: list[int]) -> str:
    return re.sub("[{}]", "", tokenizer.decode(ids, skip_special_tokens=True))
