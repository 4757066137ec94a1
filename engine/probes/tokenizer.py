"""Whether a tokenizer could have given what a suspect's server reports."""

from collections import defaultdict
from collections.abc import Sequence

from voirdire.engine.core.sanitization import replace_surrogates
from voirdire.engine.models.tokenizers.probe_texts import (
    FIXED_PROMPTS,
    LEFT_CONTEXT,
    LINE_START,
    PROBE_LINES,
    TEMPLATE_AFFIXES,
)
from voirdire.engine.models.tokenizers.signatures import TokenizerAdapter, TokenizerSignature
from voirdire.engine.records import Answer

# With fewer, a tokenizer that is not known could fit by chance.
MIN_TOKEN_COUNTS, MIN_TRUNCATED_COPIES, MIN_COPIES_WITH_LOGPROBS = 3, 3, 2
MIN_COPY_LENGTH = 12
TRIMMED_CHARACTERS = " \n\ufffd"


class TokenizerObservations:
    """Prompts' token counts, and the tokens and the ends of lines that the suspect copied.

    With `fixed`, only the counts of those prompts for which tokenizers are recorded.
    """

    def __init__(self, answers: Sequence[Answer], fixed_prompts_only: bool = False) -> None:
        counts = defaultdict[tuple[str, str], set[int]](set)
        for _, query, response, _ in answers:
            if (
                response.prompt_tokens
                and not query.context
                and (query.prompt in FIXED_PROMPTS or not fixed_prompts_only)
            ):
                counts[query.mode, replace_surrogates(query.prompt)].add(response.prompt_tokens)
        # A hidden prompt that varies, or a count that never does, says nothing of the tokenizer.
        steady = all(len(own) == 1 for own in counts.values())
        varied = len(counts) < 2 or len({*own for own in counts.values()}) > 1
        self.token_counts = (
            {key: min(own) for key, own in counts.items()} if steady and varied else {}
        )
        self._copies = [(answer, line) for answer in answers if (line := _find_copied_line(answer))]

    @property
    def is_sufficient(self) -> bool:
        modes = [
            mode
            for mode, prompt in self.token_counts
            if any(line in prompt for line in PROBE_LINES)
        ]
        counted = sum(mode in modes for mode, _ in self.token_counts) >= MIN_TOKEN_COUNTS
        lists = sum(bool(answer.response.logprobs) for answer, _ in self._copies)
        return (
            counted
            or lists >= MIN_COPIES_WITH_LOGPROBS
            or len(self._copies) >= MIN_TRUNCATED_COPIES
        )

    def matches_tokenizer(self, tokenizer: TokenizerSignature | TokenizerAdapter) -> bool:
        modes = {mode for mode, _ in self.token_counts}
        if modes:
            return all(
                any(self._matches_token_counts(tokenizer, m, f) for f in TEMPLATE_AFFIXES)
                for m in modes
            )
        return all(_matches_copy(tokenizer, *copy) for copy in self._copies)

    def _matches_token_counts(
        self, tokenizer: TokenizerSignature | TokenizerAdapter, mode: str, frame: tuple[str, str]
    ) -> bool:
        """A template and a hidden prompt add the same number to every count."""
        added = {
            count - (tokenizer.count_tokens(prompt.join(frame)) or 0)
            for (own, prompt), count in self.token_counts.items()
            if own == mode
        }
        return len(added) == 1


def _find_copied_line(answer: Answer) -> str:
    """The line that it was copying when the limit cut it off, if any."""
    query, text = answer.query, answer.response.text.strip(TRIMMED_CHARACTERS)
    if answer.response.finish != "length" or len(text) < MIN_COPY_LENGTH:
        return ""
    text = text if query.mode == "chat" else f"{LINE_START} {text}"
    return next(
        (line for line in PROBE_LINES[1:] if line in query.prompt and line.startswith(text)), ""
    )


def _matches_copy(
    tokenizer: TokenizerSignature | TokenizerAdapter, answer: Answer, line: str
) -> bool:
    """Whether it would be cut off at the same place, and start the same tokens."""
    query, response = answer.query, answer.response
    start = len(LEFT_CONTEXT) + (0 if query.mode == "chat" else len(LINE_START))
    text = LEFT_CONTEXT + line
    spans = [span for span in tokenizer.get_spans(text) if span[1] > start]
    limit = query.decoding.max_tokens
    if len(spans) <= limit:
        return False
    # A character that the limit splits is lost, so the text ends where the next token starts.
    if text[start : spans[limit][0]].strip() != response.text.strip(TRIMMED_CHARACTERS):
        return False
    expected_tokens = {text[a:b].strip() for a, b in spans[:limit]}
    listed = (token.strip() for token, alternatives in response.logprobs if alternatives)
    return all(token in expected_tokens for token in listed if token and token.isascii())
