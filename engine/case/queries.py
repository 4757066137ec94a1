"""The ordinary queries of a case: the built-in bank, or the user's files."""

import random
import tomllib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path

from voirdire.engine.case.schema import Case
from voirdire.engine.core.errors import BadInput
from voirdire.engine.readers.conversation_formats import extract_turns
from voirdire.engine.readers.files import Row, strip_gzip_suffix
from voirdire.engine.readers.log_formats import normalize_rows
from voirdire.engine.readers.table_reader import get_cell, read_table
from voirdire.engine.records import Query

# In order of preference. The later ones are the fields of the paper's data sets.
QUERY_COLUMNS = (
    *("prompt", "query", "prompts", "queries", "question", "text", "input", "instruction"),
    *("sentence", "sentence_good", "goal", "english"),
)
MAX_TEXT_COUNT = 10_000


def load_case_queries(case: Case) -> list[Query]:
    """The queries in the order in which they are asked, taking from each source in turn."""
    chance = random.Random(case.seed or 0)
    if case.query_files:
        sources = [read_queries(Path(path)) for path in case.query_files]
    else:
        bank = tomllib.loads(files(__package__).joinpath("default_prompts.toml").read_text("utf-8"))
        sources = [
            [Query(prompt, "bank", kind) for prompt in chance.sample(prompts, len(prompts))]
            for kind, prompts in bank.items()
        ]
    if case.query_sample_size:
        for source in sources:
            if len(source) < case.query_sample_size:
                name = source[0].source
                raise BadInput(
                    f"Cannot sample {case.query_sample_size} from {name}: it has {len(source)}."
                )
        sources = [chance.sample(source, case.query_sample_size) for source in sources]
    return _deduplicate_queries(filter(None, (*row for row in zip_longest(*sources))))


def read_queries(path: Path) -> list[Query]:
    """The distinct queries of a table or data set, or of a text file with one to a line."""
    return _extract_queries(path, read_table(path, QUERY_COLUMNS, allow_plain_lines=True))


def _extract_queries(path: Path, rows: Sequence[Row]) -> list[Query]:
    queries = _deduplicate_queries(
        Query(turn.prompt, "bank", strip_gzip_suffix(path).stem, context=turn.context)
        for row in normalize_rows(rows, str(path), QUERY_COLUMNS)
        for turn in extract_turns(row, QUERY_COLUMNS)
        if turn.prompt.strip()
    )
    if not queries:
        raise BadInput(f"{path} holds no queries.")
    return queries


def read_texts(path: Path) -> list[str]:
    """The texts of a query file, to be explained. A column named `text` comes before any other."""
    rows = read_table(path, QUERY_COLUMNS, allow_plain_lines=True)
    named = rows and all(isinstance(get_cell(row, "text", str(path)), str) for row in rows)
    texts = (
        [row["text"] for row in rows] if named else [q.prompt for q in _extract_queries(path, rows)]
    )
    if not 0 < len(texts := list(filter(str.strip, texts))) <= MAX_TEXT_COUNT:
        raise BadInput(
            f"{path} must hold from 1 to {MAX_TEXT_COUNT:,} texts, and has {len(texts):,}."
        )
    return texts


def _deduplicate_queries(queries: Iterable[Query]) -> list[Query]:
    first: dict[str, Query] = {}
    for query in queries:
        first.setdefault(query.text, query)
    return list(first.values())


def compute_diversity(queries: Sequence[Query]) -> float:
    """Equation 1 of the paper: data sets per hundred queries."""
    return 100 * len({query.source for query in queries}) / len(queries) if queries else 0.0
