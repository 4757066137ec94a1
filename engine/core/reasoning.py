"""Separate a chat model's reasoning from its answer, and raise the token limit to fit both."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from voirdire.engine.records import Decoding, Response

# Tokens added to the limit after the first reply that reasoning emptied, and at most.
INITIAL_EXTRA_TOKENS, MAX_EXTRA_TOKENS = 512, 8192


class Delimiters(NamedTuple):
    """`template_opens` is true if a chat template may write `opening`, so that replies lack it."""

    opening: str
    closing: str
    template_opens: bool = True


REASONING_DELIMITERS = (
    Delimiters("<think>", "</think>"),  # DeepSeek, Qwen, GLM, MiniMax, Nemotron, OLMo, Phi
    Delimiters("[THINK]", "[/THINK]"),  # Mistral
    Delimiters("<|channel>thought", "<channel|>"),  # Gemma 4
    Delimiters("<unused94>thought", "<unused95>"),  # MedGemma
    Delimiters("◁think▷", "◁/think▷"),  # Kimi
    Delimiters("<seed:think>", "</seed:think>"),  # Seed-OSS
    Delimiters("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    Delimiters("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Delimiters("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker, Sky-T1
    Delimiters("<thought>", "</thought>"),  # EXAONE Deep
    Delimiters("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    Delimiters("Here is my thought process:", "Here is my response:", False),  # Granite 3.2
    Delimiters("<thinking>", "</thinking>", False),
    Delimiters("<reasoning>", "</reasoning>", False),
)
# What some families put around the answer that follows their reasoning.
ANSWER_DELIMITERS = (
    ("<answer>", "</answer>"),
    ("<response>", "</response>"),
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<|START_TEXT|>", "<|END_TEXT|>"),
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
    ("", "[END FINAL RESPONSE]"),
)
# gpt-oss writes a header before each message, and the answer on the channel `final`. A header
# that the token limit cut off ends the text.
_HARMONY_HEADER = re.compile(
    r"(?:<\|start\|>[^<]{0,100})?<\|channel\|>(\w*)[^<]{0,100}"
    r"(?:<\|constrain\|>[^<]{0,100})?(?:<\|message\|>|(?:<[|\w]*)?\Z)"
)
_HARMONY_END = re.compile(r"<\|(?:end|return|call|start)\|>")
# The same, from a server that drops special tokens: "analysisWe need...assistantfinalThe sea...".
_BARE_HARMONY_OPENING = re.compile(r"analysis[A-Z][a-z]*,? [a-z]")
_BARE_HARMONY_CLOSING = "assistantfinal"


class SplitText(NamedTuple):
    """`is_opened_by_template` is true if the text closes reasoning that it did not open."""

    reasoning: str
    answer: str
    is_opened_by_template: bool = False


def split_reasoning(text: str) -> SplitText:
    """Split `text` at its reasoning delimiters. Reasoning that is never closed leaves no answer.

    Delimiters that are opened in the middle of `text` are quoted by the answer, and are kept.
    """
    stripped = text.lstrip()
    for opening, closing, _ in REASONING_DELIMITERS:
        if stripped.startswith(opening):
            reasoning, _, answer = stripped.removeprefix(opening).partition(closing)
            return SplitText(reasoning, _unwrap_answer(answer))
    if harmony := _split_harmony(stripped):
        return harmony
    for opening, closing, template_opens in REASONING_DELIMITERS:
        reasoning, closed, answer = text.partition(closing)
        if closed and template_opens and opening not in reasoning:
            return SplitText(reasoning, _unwrap_answer(answer), is_opened_by_template=True)
    # A special token is never the answer's own text, even when no reasoning comes before it.
    return SplitText("", _unwrap_answer(text) if stripped.startswith("<|START_") else text)


def _unwrap_answer(answer: str) -> str:
    for opening, closing in ANSWER_DELIMITERS:
        if (stripped := answer.lstrip()).startswith(opening) and (opening or closing in answer):
            return stripped.removeprefix(opening).partition(closing)[0].strip("\r\n")
    return answer.lstrip("\r\n")


def _split_harmony(text: str) -> SplitText | None:
    """Return None if `text` is not in the Harmony format."""
    preamble, *parts = _HARMONY_HEADER.split(text)
    is_opened_by_template = preamble.endswith("<|end|>")
    if parts and (is_opened_by_template or not preamble):
        channels = ["analysis", *parts[::2]]
        bodies = [_HARMONY_END.split(body, maxsplit=1)[0] for body in (preamble, *parts[1::2])]
        messages = [(name, body) for name, body in zip(channels, bodies, strict=True) if body]
        return SplitText(
            "\n".join(body for name, body in messages if name != "final"),
            "\n".join(body for name, body in messages if name == "final"),
            is_opened_by_template,
        )
    reasoning, closed, answer = text.partition(_BARE_HARMONY_CLOSING)
    if _BARE_HARMONY_OPENING.match(text) or (closed and text.startswith("analysis")):
        return SplitText(reasoning.removeprefix("analysis"), answer)
    return None


class ReasoningTracker:
    """What one model's replies have shown of how it reasons."""

    def __init__(self) -> None:
        self._extra_tokens, self._is_opened_by_template = 0, False

    def extend_token_limit(self, decoding: Decoding) -> Decoding:
        return replace(decoding, max_tokens=decoding.max_tokens + self._extra_tokens)

    def separate_reasoning(self, response: Response, room: int) -> Response:
        """`room` is the number of tokens that had been added to this request's limit."""
        reasoning, answer, is_opened_by_template = split_reasoning(response.text)
        is_truncated = response.finish == "length"
        self._is_opened_by_template |= is_opened_by_template
        # Once a template is known to open the tag, a reply cut off before closing it has no answer.
        if is_truncated and self._is_opened_by_template and answer == response.text:
            reasoning, answer = answer, ""
        response = replace(response, text=answer, reasoning=response.reasoning + reasoning)
        if answer.strip() or not (is_truncated or response.reasoning):
            return response
        if is_truncated:
            extra_tokens = min(max(INITIAL_EXTRA_TOKENS, 4 * room), MAX_EXTRA_TOKENS)
            self._extra_tokens = max(self._extra_tokens, extra_tokens)
        reason = "reasoning used up the limit" if is_truncated else "only reasoning came back"
        return replace(response, withheld=reason)
