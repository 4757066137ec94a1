"""Bound the earlier messages that each turn of a conversation carries."""

from collections import deque

from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.readers.messages import Message

# Every exchange stores its context, so without these limits a log would grow as its square.
MAX_CONTEXT_MESSAGES, MAX_EARLIER_SYSTEM_MESSAGES = 20, 4
MAX_TRANSCRIPT_MESSAGE_CHARACTERS, MAX_TRANSCRIPT_CONTEXT_CHARACTERS = 2000, 8000


class ContextWindow:
    """The latest messages of a conversation, after the first system messages that preceded them.

    With `is_logged`, their length is limited too. Omitted text is then replaced by its hash, so
    that two exchanges have the same context only if their whole conversations are the same.
    A query's context is sent to a model, so it gets neither the length limit nor the hash.
    """

    def __init__(self, *, is_transcript: bool) -> None:
        self._is_transcript = is_transcript
        self._system_messages: list[Message] = []
        self._recent_messages = deque[Message]()
        self._character_count, self._omitted_hash = 0, ""

    def append(self, role: str, text: str) -> None:
        if self._is_transcript and len(text) > MAX_TRANSCRIPT_MESSAGE_CHARACTERS:
            marker = f" {_format_marker(compute_digest(text))} "
            half = (MAX_TRANSCRIPT_MESSAGE_CHARACTERS - len(marker)) // 2
            text = text[:half] + marker + text[-half:]
        self._recent_messages.append((role, text))
        self._character_count += len(text)
        while len(self._recent_messages) > MAX_CONTEXT_MESSAGES or (
            self._is_transcript and self._character_count > MAX_TRANSCRIPT_CONTEXT_CHARACTERS
        ):
            self._evict_oldest()

    def get_messages(self) -> tuple[Message, ...]:
        markers = [("user", _format_marker(self._omitted_hash))] if self._omitted_hash else []
        return (*self._system_messages, *markers, *self._recent_messages)

    def _evict_oldest(self) -> None:
        role, text = message = self._recent_messages.popleft()
        self._character_count -= len(text)
        if role == "system" and len(self._system_messages) < MAX_EARLIER_SYSTEM_MESSAGES:
            self._system_messages.append(message)
        elif self._is_transcript:
            self._omitted_hash = compute_digest(self._omitted_hash, message)


def _format_marker(text_hash: str) -> str:
    return f"[omitted {text_hash[:16]}]"
