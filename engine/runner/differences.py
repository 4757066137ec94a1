"""Compare stored results with recomputed ones, allowing for another machine's arithmetic.

Each tolerance is about four times the difference between float32 and bfloat16 on SmolLM2-135M.
"""

import math
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from voirdire.engine.core.serialization import to_named_fields

# Both absolute and relative.
NUMERIC_TOLERANCE = 0.02
# On the natural logarithm of an e-value.
LOG_E_VALUE_ABSOLUTE_TOLERANCE, LOG_E_VALUE_RELATIVE_TOLERANCE = 0.2, 0.04
# On the L1 distance between two sets of token values, divided by the sum of their L1 norms.
TOKEN_TOLERANCE = 0.15
E_VALUE_FIELDS = ("odds", "evidence")
SENTENCE_FIELDS = ("reason", "summary", "doubt")
# A number that stands alone in a sentence. The digits in a name such as Llama-3.1-8B do not match.
NUMBER = re.compile(r"(?<![\w.:/-])(-?\d+(?:,\d{3})*(?:\.\d+)?(?::1)?)(?![\w/-]|\.\d)")
MAX_VALUE_CHARACTERS = 160


def find_differences(location: str, stored: Any, recomputed: Any, field: str = "") -> Iterator[str]:
    """Yield a sentence for each value inside `stored` that differs from that in `recomputed`.

    Both may nest records, dicts and sequences. `location` names them in the sentences, and `field`
    is the serialized name of the record's field that holds them, which selects the tolerance.
    """
    match stored, recomputed:
        case Struct(), Struct():
            recomputed_fields = to_named_fields(recomputed)
            for name, value in to_named_fields(stored).items():
                other = recomputed_fields[name]
                yield from find_differences(f"{location}.{name}", value, other, name)
        case dict(), dict() if stored.keys() == recomputed.keys():
            for key, value in stored.items():
                yield from find_differences(f"{location}.{key}", value, recomputed[key])
        case dict(), dict():
            yield _format_difference(location, sorted(stored), sorted(recomputed))
        case list() | tuple(), list() | tuple() if len(stored) == len(recomputed):
            for index, value in enumerate(stored):
                yield from find_differences(f"{location}[{index}]", value, recomputed[index])
        case _ if not _is_close(stored, recomputed, field):
            yield _format_difference(location, stored, recomputed)


def is_token_distance_small(
    stored: Mapping[Hashable, float], recomputed: Mapping[Hashable, float]
) -> bool:
    """Compare the values as a whole, since rounding can add or drop a token near a threshold."""
    distance = sum(
        abs(stored.get(key, 0) - recomputed.get(key, 0)) for key in {*stored, *recomputed}
    )
    norm = sum(map(abs, (*stored.values(), *recomputed.values())))
    return math.isfinite(norm) and distance <= TOKEN_TOLERANCE * norm


def _is_close(stored: Any, recomputed: Any, field: str) -> bool:
    if stored == recomputed:
        return True
    if field in E_VALUE_FIELDS:
        return _is_e_value_close(stored, recomputed)
    if field in SENTENCE_FIELDS:
        old, new = NUMBER.split(stored), NUMBER.split(recomputed)
        return old[::2] == new[::2] and all(
            map(_is_numeral_close, old[1::2], new[1::2], strict=True)
        )
    is_figure = isinstance(stored, float) and isinstance(recomputed, float | int)
    return is_figure and math.isclose(
        stored, recomputed, rel_tol=NUMERIC_TOLERANCE, abs_tol=NUMERIC_TOLERANCE
    )


def _is_e_value_close(stored: float, recomputed: float) -> bool:
    """Below 1, an e-value is no evidence, and its logarithm is dominated by rounding."""
    return stored >= 0 and math.isclose(
        math.log1p(stored),
        math.log1p(recomputed),
        abs_tol=LOG_E_VALUE_ABSOLUTE_TOLERANCE
        + LOG_E_VALUE_RELATIVE_TOLERANCE * math.log1p(recomputed),
    )


def _is_numeral_close(stored: str, recomputed: str) -> bool:
    old, new = (float(text.removesuffix(":1").replace(",", "")) for text in (stored, recomputed))
    if recomputed.endswith(":1"):
        return _is_e_value_close(old, new)
    # Two nearly equal values can be rounded to numerals that differ by 1 in the last digit.
    last_digit = 10.0 ** -len(recomputed.partition(".")[2])
    return math.isclose(old, new, rel_tol=NUMERIC_TOLERANCE, abs_tol=NUMERIC_TOLERANCE + last_digit)


def _format_difference(location: str, stored: object, recomputed: object) -> str:
    old, new = (repr(value)[:MAX_VALUE_CHARACTERS] for value in (stored, recomputed))
    return f"{location} is stored as {old}, but is recomputed as {new}."
