"""Read users' files, within stated limits: text, JSON and settings."""

import gzip
import json
import re
import tomllib
import unicodedata
import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from voirdire.engine.core.errors import BadInput, describe_error

MAX_FILE_BYTES = 256 * 2**20
MAX_SETTINGS_BYTES = 2**20
# tomllib's time and memory grow with the square of a dotted key's length.
MAX_KEY_PARTS = 16
_KEY_PART = r"""(?:(?<![\w-])[\w-]++|(?<!\\)"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_KEY_PARTS}}}")
_WHITESPACE = re.compile(r"\s*")
Row = dict[str, Any]
# Stands for the value of a column that a row has twice, with different values. It is an error only
# when that column is read, so that an unused column may be repeated.
CONFLICT = sentinel("CONFLICT")


def strip_gzip_suffix(path: Path) -> Path:
    """The name that the file had before it was gzipped, if it was."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    try:
        with path.open("rb") if strip_gzip_suffix(path) == path else gzip.open(path) as file:
            large = path.stat().st_size > limit
            content = b"" if large else file.read(limit + 1)  # a pipe has no size
        if large or len(content) > limit:
            raise BadInput(f"{path} is over the limit of {limit >> 20} MB.")
        return content.decode("utf-8-sig")
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8 and try again.") from error


def parse_json_values(text: str, path: Path) -> list[Any]:
    """The one value of a JSON file, or the many of JSON Lines."""
    decoder, values, at = json.JSONDecoder(object_pairs_hook=_merge_pairs), [], 0
    try:
        while (blank := _WHITESPACE.match(text, at)) and blank.end() < len(text):
            value, at = decoder.raw_decode(text, blank.end())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {describe_error(error)}") from error
    return values


def build_row(pairs: Iterable[tuple[str, Any]]) -> Row:
    """Return a row with its column names in one spelling, and CONFLICT for a repeated column."""
    return _merge_pairs((normalize_column_name(name), value) for name, value in pairs)


def _merge_pairs(pairs: Iterable[tuple[str, Any]]) -> Row:
    row: Row = {}
    for name, value in pairs:
        row[name] = CONFLICT if name in row and row[name] != value else value
    return row


def read_toml(path: Path) -> Row:
    """A file's settings, with the keys of its outer two levels in any letter case."""
    text = read_text(path, MAX_SETTINGS_BYTES)
    if _LONG_KEY.search(text):
        raise BadInput(f"{path} has a dotted key over the limit of {MAX_KEY_PARTS} parts.")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {describe_error(error)}") from error
    return {
        key: list(map(normalize_keys, value)) if isinstance(value, list) else normalize_keys(value)
        for key, value in normalize_keys(table).items()
    }


def normalize_keys(table: Any) -> Any:
    """A table with its keys in one spelling. Anything else is left as it is."""
    return (
        {normalize_column_name(k): v for k, v in table.items()}
        if isinstance(table, dict)
        else table
    )


def convert_settings[Settings](settings: Row, kind: type[Settings], source: str) -> Settings:
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"In {source}: {str(error).replace('$.', '')}") from error


@lru_cache(1024)
def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def normalize_keyword(value: str) -> str:
    """Return one spelling of a typed keyword, whatever its case, width, spacing or final period."""
    return normalize_column_name(unicodedata.normalize("NFKC", value)).removesuffix(".")
