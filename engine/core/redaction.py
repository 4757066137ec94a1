"""Recognise secrets, and take them out of text in any encoding that a server may echo."""

import base64
import html
import re
from collections.abc import Iterable, Iterator
from typing import Any

REDACTED = "***"
# Anything shorter is a placeholder such as "none", and removing it would damage ordinary text.
MIN_SECRET_LENGTH = 6
SECRET_NAME = re.compile(
    r"key$|(?<!stop_)(?<![be]os_)(?<!pad_)token$|secret|passw|pass$|pwd|auth(?!or$)|credential"
    r"|bearer|jwt|sig(nature)?$|^(k|t|code|session)$",
    re.IGNORECASE,
)
# No word is a dozen letters and digits mixed, or starts as the common providers' keys do.
SECRET_VALUE = re.compile(
    r"\b(?=[a-zA-Z]*+\d)(?=\d*+[a-zA-Z])[a-zA-Z\d]{12,}|\b(sk|hf|gsk)[-_]\S{6}"
)
LONG_RUN_OR_UUID = re.compile(r"[a-zA-Z\d]{16}|(-[a-fA-F\d]{4}){3}-[a-fA-F\d]{12}")
# A change between a letter and a digit, or from lower to upper case. A model's name has few.
CLASS_CHANGE = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[a-zA-Z])")
MIN_RANDOM_CLASS_CHANGES = 6

# Every secret that this process has been given, so that its log can be kept free of them.
_registered_secrets: set[str] = set()


def is_likely_secret(name: str, value: str) -> bool:
    return bool(SECRET_NAME.search(name) or SECRET_VALUE.search(value))


def is_likely_random(value: str) -> bool:
    """Return whether `value` reads as generated characters, not words and version numbers."""
    change_count = len(CLASS_CHANGE.findall(value))
    return change_count >= MIN_RANDOM_CLASS_CHANGES or bool(LONG_RUN_OR_UUID.search(value))


class SecretRedactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        kept = sorted({s for s in secrets if len(s) >= MIN_SECRET_LENGTH}, key=len, reverse=True)
        _registered_secrets.update(kept)
        self._pattern = re.compile(
            "|".join([*_iter_encoded_patterns(secret) for secret in kept]) or "(?!)"
        )

    def __call__(self, value: Any) -> Any:
        """Text, or anything parsed from JSON, without the secrets."""
        match value:
            case str():
                return self._pattern.sub(REDACTED, value)
            case list():
                return [self(item) for item in value]
            case dict():
                return {self(key): self(item) for key, item in value.items()}
        return value


def redact_registered_secrets(text: str) -> str:
    return str(SecretRedactor(_registered_secrets)(text))


def _iter_encoded_patterns(secret: str) -> Iterator[str]:
    """Patterns for the secret as it is, and as URLs, HTML, hexadecimal and base64 write it."""
    raw = secret.encode(errors="replace")
    yield "".join(
        rf"(?:{re.escape(c)}|(?i:%(?:25)?{c.encode(errors='replace').hex('%')}))" for c in secret
    )
    yield re.escape(html.escape(secret))
    yield f"(?i:{raw.hex()})"
    # Base64 works on threes, so the text depends on how many bytes come before.
    for shift in range(3):
        whole = base64.b64encode(bytes(shift) + raw).decode()
        own = whole[(0, 2, 3)[shift] : (shift + len(raw)) * 4 // 3]
        yield own.replace("+", "(?:[+-]|%2[bB])").replace("/", "(?:[/_]|%2[fF])")
