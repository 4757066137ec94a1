"""Any Hugging Face classifier, masked model or decoder, deciding on one text."""

from collections import deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from voirdire.engine.classifiers.fine_tuning import get_pooling_position
from voirdire.engine.classifiers.heads import OutputHead
from voirdire.engine.classifiers.inputs import (
    DEFAULT_TEMPLATE,
    ModelInput,
    find_mask_position,
    get_baseline_token_id,
    get_word_token_id,
    split_template,
    tokenize_input,
)
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import Progress, ProgressCallback
from voirdire.engine.core.registry import EXPLAINERS
from voirdire.engine.explain.subject import iter_attributions
from voirdire.engine.explain.transformer_target import TransformerTarget
from voirdire.engine.models.local.errors import is_out_of_memory
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.records import Attribution

MAX_LABEL_SEARCH_TOKENS = 8


class ExplainOptions(NamedTuple):
    """The template holds {text} and, for a masked model, {mask}. `labels` are its verbaliser.

    `token` picks the generated token to explain, from 1. A `prefix` goes before the template.
    """

    text: str
    unit: str = "token"
    template: str = ""
    labels: tuple[str, ...] = ()
    target: str = ""
    token: int = 0
    second: str | None = None
    prefix: str = ""

    @property
    def texts(self) -> list[str]:
        return [self.text] if self.second is None else [self.text, self.second]


class HuggingFaceModel:
    def __init__(self, source: ModelLoader) -> None:
        self._head_type, self._window = source.head_type, source.window_length
        if source.config.is_encoder_decoder and self._head_type != "SequenceClassification":
            raise BadInput(f"{source.name} is an encoder-decoder without a classification head.")
        if not self._head_type:
            raise BadInput(
                f"{source.name} is not a classifier, a masked model or a decoder: its "
                f"architecture is {source.architecture or 'not recorded'}."
            )
        if self._head_type == "CausalLM" and not source.is_causal:
            raise BadInput(f"{source.name} does not write from left to right in one pass.")
        kind = (
            source.decoder_class
            if self._head_type == "CausalLM"
            else f"AutoModelFor{self._head_type}"
        )
        self.network = source.load_network(kind, allow_offload=True).requires_grad_(False)
        self.network.config.use_cache = False
        self.tokenizer = source.tokenizer
        self._get_prefix_cache = lru_cache(1)(self._compute_prefix_cache)
        if getattr(self.network.config, "pad_token_id", None) is None:
            self.network.config.pad_token_id = self.tokenizer.pad_token_id

    def build_target(self, question: ExplainOptions) -> TransformerTarget:
        if not 0 <= question.token < self._window // 2:
            raise BadInput(f"--token must be from 1 to {self._window // 2 - 1}.")
        causal, tokenizer = self._head_type == "CausalLM", self.tokenizer
        given = self._tokenize_options(
            question, self._window - causal * max(MAX_LABEL_SEARCH_TOKENS, question.token)
        )
        padding = 0
        if causal:
            head, names = self._next_token_head, []
            given = self._extend_with_generation(head, given, question)
        elif self._head_type == "MaskedLM":
            place, names = find_mask_position(tokenizer, given), list(question.labels)
            given.spans.pop(place, None)
            columns: Any = [get_word_token_id(tokenizer, name) for name in names] or slice(None)
            head = OutputHead(
                self.network, lambda output: output.logits[:, 0, columns], place, True
            )
        else:
            config = self.network.config
            names = [config.id2label[i] for i in range(config.num_labels)]
            head = OutputHead(
                self.network, lambda output: output.logits, get_pooling_position(self.network)
            )
            if config.is_encoder_decoder:
                given = self._fix_eos_tokens(given)
            elif head.position == -1:
                last = self._find_last_unpadded(given.token_ids)
                head, padding = head._replace(position=last), len(given.token_ids) - 1 - last
        text, absent = "\n".join(question.texts), get_baseline_token_id(tokenizer)
        prefixed = causal and min(given.spans, default=0)
        memory = self._get_prefix_cache if prefixed and self._is_cache_exact else None
        subject = TransformerTarget(head, given, text, question.unit, absent, memory)
        subject.padding_length = padding
        subject.is_multi_label = (
            getattr(self.network.config, "problem_type", "") == "multi_label_classification"
        )
        if question.target:
            subject.target_class = self._resolve_target_class(question.target, names)
        subject.prediction, subject.target = (
            names[i] if names else tokenizer.decode([i])
            for i in (subject.predicted_class, subject.target_class)
        )
        return subject

    def _tokenize_options(self, question: ExplainOptions, window: int) -> ModelInput:
        template = question.template or "{text}"
        bare = not question.template and self._head_type == "MaskedLM"
        if bare and self.tokenizer.mask_token not in question.text:
            template = DEFAULT_TEMPLATE
        fixed = split_template(template, len(question.texts))
        fixed[0] = question.prefix + fixed[0]
        given = tokenize_input(self.tokenizer, question.texts, fixed, window)
        return given._replace(token_ids=given.token_ids or [self.tokenizer.bos_token_id or 0])

    def _extend_with_generation(
        self, head: OutputHead, given: ModelInput, question: ExplainOptions
    ) -> ModelInput:
        """The input up to the token asked for; else up to a label, if the model writes one."""
        for label in question.labels:
            get_word_token_id(self.tokenizer, label)
        labels, new = {label.lower() for label in question.labels}, list[int]()
        if not (labels or question.token):
            return given
        skip = min(given.spans, default=0) * (cached := self._is_cache_exact)
        memory, unread = (
            deepcopy(self._get_prefix_cache(tuple(given.token_ids[:skip]))),
            given.token_ids[skip:],
        )
        for _ in range(question.token or MAX_LABEL_SEARCH_TOKENS):
            row = torch.tensor(
                [unread if cached else given.token_ids + new], device=self.network.device
            )
            output = head.run_network(
                input_ids=row, **{"cache": memory, "use_cache": True} if cached else {}
            )
            memory, unread = cached and output.cache, [int(head.extract_logits(output).argmax())]
            new += unread
            labelled = self.tokenizer.decode(unread).strip().lower() in labels
            if len(new) == question.token or (labelled and not question.token):
                return given._replace(token_ids=given.token_ids + new[:-1])
        return given

    def _fix_eos_tokens(self, given: ModelInput) -> ModelInput:
        """An encoder-decoder classifies at the last EOS token, so none of them may be masked."""
        eos_token_id = self.network.config.eos_token_id
        if eos_token_id not in given.token_ids:
            raise BadInput(
                "This encoder-decoder classifies at its EOS token, but its tokenizer adds none."
            )
        spans = {i: span for i, span in given.spans.items() if given.token_ids[i] != eos_token_id}
        return given._replace(spans=spans)

    def _find_last_unpadded(self, ids: list[int]) -> int:
        """Where a decoder that classifies decides."""
        padding = self.network.config.pad_token_id
        return max((place for place, token in enumerate(ids) if token != padding), default=0)

    @cached_property
    def _next_token_head(self) -> OutputHead:
        """The head runs at the last position alone, if that gives what a plain pass gives."""
        plain = OutputHead(self.network, lambda output: output.logits[:, -1], -1)
        narrow = plain._replace(is_lm_head=True)
        return narrow if self._matches_forward_pass(lambda rows: narrow(input_ids=rows)) else plain

    @cached_property
    def _is_cache_exact(self) -> bool:
        """Whether going on from a cached prefix, in a batch, gives what a plain pass gives."""

        def compute_cached_logits(rows: torch.Tensor) -> torch.Tensor:
            cut = rows.shape[1] // 2
            (
                memory := self._compute_prefix_cache(tuple(rows[0, :cut].tolist()))
            ).batch_repeat_interleave(2)
            return self._next_token_head(input_ids=rows[:, cut:], cache=memory, use_cache=True)

        return self._matches_forward_pass(compute_cached_logits)

    def _matches_forward_pass(self, shortcut: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        rows, plain = self._check_batch
        try:
            return bool(torch.allclose(shortcut(rows).log_softmax(1), plain, atol=0.01))
        except Exception as error:  # each architecture keeps its state in its own way
            if is_out_of_memory(error):
                raise
            return False

    @cached_property
    def _check_batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        ids = self.tokenizer("It was a very long way").input_ids[:8]
        rows = torch.tensor([ids, ids], device=self.network.device)
        return rows, self.network(input_ids=rows).logits[:, -1].log_softmax(1)

    def _compute_prefix_cache(self, ids: tuple[int, ...]) -> Any:
        row = torch.tensor([ids], device=self.network.device)
        return self.network.base_model(row, use_cache=True).cache if ids else None

    def _resolve_target_class(self, target: str, names: list[str]) -> int:
        folded = [name.lower() for name in names]
        if names and target.lower() not in folded:
            raise BadInput(f"The target must be one of: {', '.join(names)}.")
        return folded.index(target.lower()) if names else get_word_token_id(self.tokenizer, target)


def explain_texts(
    model: str,
    questions: Sequence[ExplainOptions],
    explainers: Sequence[str],
    device: str,
    report: ProgressCallback,
) -> list[dict[str, Attribution]]:
    """For each question, each explainer's attribution. The model is loaded once."""
    for name in explainers or [""]:
        EXPLAINERS.require_name(name)
    loaded, found = HuggingFaceModel(ModelLoader(model, ModelCache(device), report)), []
    for done, question in enumerate(questions):
        if done:
            report(Progress("Explaining", done, len(questions)))
        subject = loaded.build_target(question)
        found.append({name: deque(iter_attributions(subject, name), 1)[0] for name in explainers})
    return found
