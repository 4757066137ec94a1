"""Read labelled examples and their rationales: TSE, e-SNLI, or the user's own."""

import re
import unicodedata
from contextlib import suppress
from json import loads
from pathlib import Path
from typing import Any, NamedTuple

from voirdire.engine.classifiers.inputs import Span
from voirdire.engine.core.errors import BadInput
from voirdire.engine.readers.files import Row
from voirdire.engine.readers.table_reader import get_cell, get_column_text, read_table

TEXT_COLUMNS = ("text", "sentence1", "premise", "sentence", "tweet", "review", "input")
SECOND_TEXT_COLUMNS = ("second", "sentence2", "hypothesis", "text2", "text_pair")
LABEL_COLUMNS = ("label", "gold_label", "sentiment", "class", "target")
RATIONALE_COLUMNS = ("rationale", "rationales", "selected_text", "highlight", "evidence")
ESNLI_RATIONALE_COLUMNS = ("sentence1_marked_1", "sentence2_marked_1")
# Nearly every neutral tweet has the whole of itself as its rationale; "-" is no agreed label.
EXCLUDED_LABELS = {"tse": "neutral", "esnli": "-"}
MAX_TEXT_CHARACTERS = 100_000
MAX_CLASSES = 50
# An empty cell, as data tools and spreadsheets write one.
MISSING_LABEL = re.compile(r"|nan|n/a|#n/a|#.+[!?]")
STARRED_SPAN = re.compile(r"\*([^*]+)\*")


class Example(NamedTuple):
    """One text or a pair. The rationale has whole words, by offsets into the joined texts."""

    texts: tuple[str, ...]
    label: str
    rationale: tuple[Span, ...]


class Dataset(NamedTuple):
    """`format_name` is tse, esnli or own."""

    format_name: str
    labels: tuple[str, ...]
    examples: list[Example]


def read_examples(path: Path) -> Dataset:
    rows = read_table(path, TEXT_COLUMNS + LABEL_COLUMNS)
    columns = set[str]().union(*rows[:100])
    form = "esnli" if ESNLI_RATIONALE_COLUMNS[0] in columns else "own"
    form = "tse" if {"selected_text", "sentiment"} <= columns else form
    fields = (
        [TEXT_COLUMNS, SECOND_TEXT_COLUMNS]
        if columns & set(SECOND_TEXT_COLUMNS)
        else [TEXT_COLUMNS]
    )
    examples: dict[str, Example] = {}
    for number, row in enumerate(rows, 1):
        place = f"{path}, row {number}"
        texts = tuple(get_column_text(row, names, place).strip() for names in fields)
        label = normalize_label(get_column_text(row, LABEL_COLUMNS, place))
        if sum(map(len, texts)) > MAX_TEXT_CHARACTERS:
            raise BadInput(f"{place} is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")
        if not all(texts) or label == EXCLUDED_LABELS.get(form):
            continue
        if MISSING_LABEL.fullmatch(label):
            raise BadInput(f"{place} has no label.")
        text = "\n".join(texts)
        marks = (
            _parse_esnli_rationale(texts, row, place)
            if form == "esnli"
            else _parse_rationale(text, row, place)
        )
        examples.setdefault(
            normalize_example_text(text), Example(texts, label, _expand_to_words(text, marks))
        )
    labels = tuple(sorted({example.label for example in examples.values()}))
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise BadInput(f"{path} must have 2 to {MAX_CLASSES} labels, and has {len(labels)}.")
    return Dataset(form, labels, list(examples.values()))


def normalize_label(label: str) -> str:
    """One spelling for a label, so that Good and good, or 1 and 1.0, are one class."""
    return re.sub(
        r"(?<=\d)[.,]0+$|(?<=\w)\.$",
        "",
        normalize_example_text(unicodedata.normalize("NFKC", label)),
    )


def normalize_example_text(text: str) -> str:
    """What two copies of a text share, whatever their case and spacing."""
    return " ".join(text.casefold().split())


def _parse_esnli_rationale(texts: tuple[str, ...], row: Row, place: str) -> list[Span]:
    """The first annotator's marks. Spreadsheets make dates of the index columns."""
    starred = "\n".join(
        get_column_text(row, [name], place, "").strip() or text
        for name, text in zip(ESNLI_RATIONALE_COLUMNS, texts, strict=False)
    )
    if (marks := _find_starred_spans("\n".join(texts), starred)) is None:
        raise BadInput(f"{place} has marked sentences that differ from its plain ones.")
    return marks


def _find_starred_spans(text: str, starred: str) -> list[Span] | None:
    """The spans of the words that have *stars* in a copy of the text; None if it is no copy."""
    words, copies = list(re.finditer(r"\S+", text)), list(re.finditer(r"\S+", starred))
    if [w[0].replace("*", "") for w in words] != [c[0].replace("*", "") for c in copies]:
        return None
    runs = STARRED_SPAN.finditer(starred) if starred.split() != text.split() else ()
    starred_offsets = {*range(*run.span()) for run in runs}
    return [
        word.span()
        for word, copy in zip(words, copies, strict=True)
        if not starred_offsets.isdisjoint(range(*copy.span()))
    ]


def _parse_rationale(text: str, row: Row, place: str) -> list[Span]:
    given: Any = next((get_cell(row, n, place) for n in RATIONALE_COLUMNS if n in row), None) or []
    if isinstance(given, str):
        given = given.strip()
        if found := _find_phrase(text, given) or _find_starred_spans(text, given):
            return found
        with suppress(ValueError, RecursionError):
            given = loads(given) if given.startswith("[") else given
        given = re.split("[|;,]", given) if isinstance(given, str) else given
    given = given if isinstance(given, list) else [str(given)]
    words = [word.span() for word in re.finditer(r"\S+", text)]
    if len(given) == len(words) and all(flag in (0, 1) for flag in given):
        return [word for word, flag in zip(words, given, strict=True) if flag]
    if not all(isinstance(phrase, str) for phrase in given):
        raise BadInput(f"{place} must have phrases as its rationale, or a 0 or 1 for each word.")
    marks, first_spans = [], _map_word_spans(text) if given else {}
    for phrase in dict.fromkeys(filter(None, map(str.strip, given))):
        span = first_spans.get(phrase) or first_spans.get(phrase.lower())
        if not (found := [span] if span else _find_phrase(text, phrase)):
            raise BadInput(f"{place} has a rationale that is not in its text: {phrase[:40]!r}.")
        marks += found
    return marks


def _map_word_spans(text: str) -> dict[str, Span]:
    """Return the first span of each word, as written and in lower case, to save a search each."""
    words = list(re.finditer(r"[^\W_]+", text))[::-1]
    return {w[0].lower(): w.span() for w in words} | {w[0]: w.span() for w in words}


def _find_phrase(text: str, phrase: str) -> list[Span]:
    """The phrase's first place: as whole words if it can be, and in any letter case if it must."""
    folded, wanted = (text, phrase) if phrase in text else (text.lower(), phrase.lower())
    spans, start = [], -1
    while wanted and (start := folded.find(wanted, start + 1)) >= 0:
        spans.append((start, end := start + len(wanted)))
        if not (folded[max(0, start - 1) : start].isalnum() or folded[end : end + 1].isalnum()):
            return spans[-1:]
    return spans[:1]


def _expand_to_words(text: str, marks: list[Span]) -> tuple[Span, ...]:
    """A mark that cuts a word takes it if it has half of it, or if no word would be left."""
    marked = {place for start, end in marks for place in range(start, end)}
    shares = {}
    for word in re.finditer(r"\S+", text) if marks else ():
        places = [n for n in range(*word.span()) if text[n].isalnum()] or range(*word.span())
        shares[word.span()] = len(marked.intersection(places)) / len(places)
    most = [span for span, share in shares.items() if share >= 0.5]
    return tuple(most or (span for span in shares if not marked.isdisjoint(range(*span))))
