"""Read rows from CSV, JSON and JSON Lines, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from voirdire.engine.core.errors import BadInput
from voirdire.engine.readers.files import (
    CONFLICT,
    MAX_FILE_BYTES,
    Row,
    build_row,
    normalize_column_name,
    normalize_keys,
    parse_json_values,
    read_text,
    strip_gzip_suffix,
)
from voirdire.engine.readers.messages import find_message_list

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
MAX_HEADER_SEARCH_ROWS = 20
# Keys under which a list is a part of one row, and so does not hold the file's rows.
ROW_LIST_KEYS = (
    *("messages", "conversations", "conversation", "contents", "turns", "history"),
    *("choices", "candidates", "resps"),
)
NO_SEPARATOR = "\0"


class _Header(NamedTuple):
    """`line_number` is the number of its last line.

    A `has_padding` one has a space after each separator.
    """

    line_number: int
    names: list[str]
    separator: str
    has_padding: bool

    @property
    def column_count(self) -> int:
        return sum(map(bool, self.names))


def read_table(path: Path, columns: Sequence[str], allow_plain_lines: bool = False) -> list[Row]:
    """The rows of a file. A row that is only a string fills the first of `columns`.

    With `plain_lines`, a file that is neither JSON nor named as a table has a row on each line.
    """
    text, suffix = read_text(path), strip_gzip_suffix(path).suffix.lower()
    if suffix in JSON_SUFFIXES:
        return _parse_json_rows(text, path, columns)
    if re.match(r'\s*(\[\s*[{"]|\{\s*")', text):
        with suppress(BadInput):  # a query may merely start like JSON
            return _parse_json_rows(text, path, columns)
    if allow_plain_lines and suffix not in TABLE_SUFFIXES:
        return [{columns[0]: line} for line in _split_lines(text)]
    return _parse_csv_rows(text, path, columns)


def get_cell(row: Row, name: str, location: str) -> Any:
    """Return the value of the column `name`, or None. `location` names the row in an error."""
    if row.get(name) is CONFLICT:
        raise BadInput(
            f"{location} has two columns named {name!r}, with different values. "
            "Rename or remove one."
        )
    return row.get(name)


def get_column_text(row: Row, names: Sequence[str], place: str, default: str | None = None) -> str:
    """The text under the first of `names` that the row has."""
    name = next((name for name in names if name in row), None)
    if name is None and default is not None:
        return default
    if name is None or not isinstance(get_cell(row, name, place), str | int | float | None):
        raise BadInput(f"{place} has no text under: {', '.join(names)}.")
    return "" if row[name] is None else str(row[name])


def _parse_json_rows(text: str, path: Path, columns: Sequence[str]) -> list[Row]:
    items = parse_json_values(text, path)
    if len(items) == 1:
        items = _unwrap_rows(items[0], columns)
    if items and all(_is_bare_message(item, columns) for item in items):
        items = [items]  # the file is one conversation
    rows = []
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict | str | list):
            raise BadInput(f"{path}, row {number} must be an object or a string.")
        key = columns[0] if isinstance(item, str) else "messages"
        rows.append(build_row(item.items()) if isinstance(item, dict) else {key: item})
    return rows


def _is_bare_message(item: Any, columns: Collection[str]) -> bool:
    is_message = isinstance(item, dict) and {"role", "content"} <= item.keys()
    return is_message and item.keys().isdisjoint([*columns, *ROW_LIST_KEYS, "custom_id"])


def _unwrap_rows(whole: Any, columns: Collection[str]) -> list[Any]:
    """The rows of a JSON document: an array, an array under one key, or a single row."""
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    table = normalize_keys(whole)
    lists = [value for key, value in table.items() if isinstance(value, list)]
    if isinstance(exported := table.get("exchanges"), list):
        return exported
    if isinstance(results := table.get("results"), dict) and "results" in results:  # promptfoo
        return _unwrap_rows(results["results"], columns)
    is_row = table.keys() & ROW_LIST_KEYS or any(
        isinstance(cell := table.get(key), str | dict) or find_message_list(cell) for key in columns
    )
    return lists[0] if len(lists) == 1 and not is_row else [whole]


def _parse_csv_rows(text: str, path: Path, columns: Collection[str]) -> list[Row]:
    """The header is the first row that names one of `columns`, unless that is a title."""
    csv.field_size_limit(MAX_FILE_BYTES)
    headers = sorted(
        _iter_header_candidates(text, columns), key=lambda h: (h.line_number, -len(h.names))
    )
    if not headers:
        raise BadInput(f"{path} needs a header row with one of: {', '.join(columns)}.")
    first, *others = headers
    # A title can be a column's name too. The true header then follows, wider and with a full table.
    for other in others:
        named = all(name.count("_") < 2 for name in other.names) or not other.has_padding
        above = _split_lines(text, other.line_number)[first.line_number - 1 : -1]
        narrow = all(
            len(line.strip(other.separator).split(other.separator)) < other.column_count
            for line in above
        )
        if (
            other.line_number > first.line_number
            and other.column_count > first.column_count
            and named
            and narrow
        ):
            with suppress(BadInput):
                rows = _parse_body_rows(other, text, path)
                if rows and all(len(row) >= other.column_count for row in rows):
                    return rows
    return _parse_body_rows(first, text, path)


def _iter_header_candidates(text: str, columns: Collection[str]) -> Iterator[_Header]:
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        for cells in islice(reader, MAX_HEADER_SEARCH_ROWS):
            if set(names := [normalize_column_name(cell) for cell in cells]) & set(columns):
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                # With one column nothing is separated, and people leave their commas unquoted.
                used = separator if len(cells) > 1 else NO_SEPARATOR
                yield _Header(reader.line_num, names, used, spaced)


def _parse_body_rows(header: _Header, text: str, path: Path) -> list[Row]:
    body = list(islice(io.StringIO(text, newline=""), header.line_number, None))
    rows = []
    for number, cells in _split_cells(header, body, path):
        if any(cell.strip() for cell in cells[len(header.names) :]):
            raise BadInput(
                f"{path}, line {header.line_number + number} has more cells than the header. "
                f"Put quotes around text that contains {header.separator!r}."
            )
        rows.append(build_row(zip(header.names, cells, strict=False)))
    return rows


def _split_cells(header: _Header, body: list[str], path: Path) -> list[tuple[int, list[str]]]:
    """Each row that holds something, with the number of its last line."""

    def parse_lines(**options: Any) -> list[tuple[int, list[str]]]:
        options |= {"delimiter": header.separator, "skipinitialspace": header.has_padding}
        reader = csv.reader(body, **options)
        return [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]

    # Most programs that write TSV quote nothing. That shows when every line is a whole row.
    literal = (
        parse_lines(quoting=csv.QUOTE_NONE) if header.separator in ("\t", NO_SEPARATOR) else []
    )
    whole = bool(literal) and all(len(cells) == len(header.names) for _, cells in literal)
    try:
        quoted = parse_lines(strict=True)
    except csv.Error as error:
        if whole:
            return literal
        raise BadInput(
            f"{path} has a quotation mark that is never closed, or text after one that is. "
            'Inside a quoted cell, write "" for each.'
        ) from error
    # A line that starts with a tab is more likely the rest of a quoted cell, such as code.
    rows = whole and header.separator == "\t" and all(cells[0].strip() for _, cells in literal)
    return literal if rows and len(quoted) < len(literal) else quoted


def _split_lines(text: str, most: int | None = None) -> list[str]:
    return [line.rstrip("\r\n") for line in islice(io.StringIO(text, newline=""), most)]
