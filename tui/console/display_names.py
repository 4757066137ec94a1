"""Each model's short name, which is the same on every screen."""

import re
from functools import lru_cache

from voirdire.engine.case.schema import Case
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.tui.formatting import build_short_names


def shorten_model_names(case: Case, text: str) -> str:
    """A name, or a sentence with names in it, as the screen shows it."""
    names, pattern = _build_short_name_pattern(tuple(entry.label for entry in case.entries))
    return escape_control_characters(
        names.get(text) or pattern.sub(lambda found: names[found[0]], text)
    )


@lru_cache(8)
def _build_short_name_pattern(labels: tuple[str, ...]) -> tuple[dict[str, str], re.Pattern[str]]:
    names = build_short_names(labels)
    longest = sorted((label for label in names if names[label] != label), key=len, reverse=True)
    return names, re.compile("|".join(map(re.escape, longest)) or "(?!)")
