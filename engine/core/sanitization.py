"""Make untrusted text safe to encode and to print in a terminal."""

import re

# Controls, direction overrides, line separators and lone surrogates.
_UNSAFE_CHARACTER = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def replace_surrogates(text: str) -> str:
    """The text at the same length, with "?" for each lone surrogate, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def escape_control_characters(text: str, keep_newlines: bool = False) -> str:
    """The text at the same length, with a glyph for each character that a terminal would obey."""

    def get_glyph(found: re.Match[str]) -> str:
        if found[0] == "\n":
            return "\n" if keep_newlines else "↵"
        return chr(0x2400 + ord(found[0])) if found[0] < " " else "�"

    return _UNSAFE_CHARACTER.sub(get_glyph, text)
