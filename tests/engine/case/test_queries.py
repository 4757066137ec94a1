import csv
import io
import json
import re

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from voirdire.engine.case.queries import compute_diversity, load_case_queries, read_queries
from voirdire.engine.case.schema import Case
from voirdire.engine.core.errors import BadInput


def read_prompts(path):
    return [query.prompt for query in read_queries(path)]


QUERIES = ["Hello, world", "Añade; sal"]


def test_the_bank_is_large_and_takes_each_kind_in_turn():
    queries = load_case_queries(Case())
    assert len({query.prompt for query in queries}) >= 200
    assert len({query.source for query in queries[:12]}) == 12


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.txt", "\ufeffHello, world\r\n\r\nAñade; sal"),
        ("q.csv", 'id,prompt\n1,"Hello, world"\n2,Añade; sal\n'),
        ("q.CSV", 'My queries;\n\nID; Prompt \n1;Hello, world\n;\n2;"Añade; sal"\n'),
        ("q.csv", "Query\nHello, world\nAñade; sal\n"),
        ("q.csv", 'id, prompt\n1, "Hello, world"\n2, Añade; sal\n'),
        ("q.tsv", "text\tid\nHello, world\t1\nAñade; sal\t2\n"),
        ("q.csv", 'Queries\nid,prompt\n1,"Hello, world"\n2,Añade; sal\n'),
        ("q.csv", 'Prompts, May\nid,prompt,by\n1,"Hello, world",a\n2,Añade; sal,b\n'),
        ("q.txt", '["Hello, world", "Añade; sal"]'),
        ("q.jsonl", '[{"prompt": "Hello, world"},\n {"prompt": "Añade; sal"}]'),
        ("q.json", '{"version": 2, "items": ["Hello, world", "Añade; sal"]}'),
        ("q.jsonl", '{"Question": "Hello, world"}\n\n"Añade; sal"\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(tmp_path / name) == QUERIES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.txt", b"\n \n", "no queries"),
        ("q.txt", b"caf\xe9", "not UTF-8"),
        ("q.txt", b"a" * 200_000, "over the limit"),
        ("q.csv", b"a,b\n1,2\n", "needs a header"),
        ("q.csv", b"id,prompt\n1,a,b\n", "more cells"),
        ("q.csv", b'id,prompt\n1,"a\n2,b\n', "never closed"),
        ("q.jsonl", b'{"prompt": "a"}\n{', "line 2"),
        ("q.jsonl", b'{"prompt": "a"}\n{"prompt": ["a"]}', "no text"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read_queries(tmp_path / name)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('ab ,;"|\t\né').filter(str.strip), min_size=1, unique=True),
    st.sampled_from(",;\t"),
)
def test_what_a_writer_saves_is_read_back(tmp_path, prompts, separator):
    # In TSV, a cell whose next line looks like a row cannot be told from a stray quote.
    assume(separator != "\t" or not any(re.search(r"\n.*\S.*\t", prompt) for prompt in prompts))
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("id", "prompt"), *enumerate(prompts)])
    (tmp_path / "q.csv").write_bytes(table.getvalue().encode())
    (tmp_path / "q.jsonl").write_text("\n".join(json.dumps({"prompt": p}) for p in prompts))
    assert read_prompts(tmp_path / "q.csv") == read_prompts(tmp_path / "q.jsonl") == prompts


def test_sampling_takes_k_from_each_file_by_the_seed(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text("\n".join(f"{name} {n}" for n in range(50)))
    files = tuple(map(str, sorted(tmp_path.glob("*.txt"))))
    first, again, other = (
        load_case_queries(Case(query_files=files, query_sample_size=4, seed=s)) for s in (1, 1, 2)
    )
    assert first == again != other
    assert [query.source for query in first] == list("abc" * 4)
    assert compute_diversity(first) == 25


@pytest.mark.parametrize(
    "lines",
    [
        ["Latin, English, and Greek were", "The lamp went out"],
        ["Text, image, and sound are", "Red, white, and blue are"],
        ['"Mind the gap', "A plain one"],
    ],
)
def test_a_query_is_never_taken_for_the_header(tmp_path, lines):
    (tmp_path / "q.csv").write_text("\n".join(["prompt", *lines]))
    assert read_prompts(tmp_path / "q.csv") == lines


def test_a_line_that_only_starts_like_json_is_a_query(tmp_path):
    (tmp_path / "q.txt").write_text('{"a": is how it starts\n[INST] hello')
    assert read_prompts(tmp_path / "q.txt") == ['{"a": is how it starts', "[INST] hello"]
