import csv
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from voirdire.engine.core.errors import BadInput
from voirdire.engine.study.data import Dataset, Example, read_examples
from voirdire.engine.study.splits import DatasetSplitter

OTHER = {"text": "other", "label": "b"}


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def list_rationale_words(example):
    return ["\n".join(example.texts)[start:end] for start, end in example.rationale]


def test_tse_drops_neutral_and_empty_tweets_and_mends_cut_words(tmp_path):
    rows = [
        ["textID", "text", "selected_text", "sentiment"],
        [1, " we are happy!!! today", "e happy", "positive"],
        [2, "just a day", "just a day", "neutral"],
        [3, "", "", "neutral"],
        [4, "unbelievably dull", "un", "negative"],
        [5, "We are  HAPPY!!! today", "today", "positive"],
    ]
    data = read_examples(write_rows(tmp_path / "train.csv", rows))
    assert (data.format_name, data.labels) == ("tse", ("negative", "positive"))
    assert list(map(list_rationale_words, data.examples)) == [["happy!!!"], ["unbelievably"]]


def test_esnli_is_read_from_its_marked_columns(tmp_path):
    header = ["gold_label", "Sentence1", "Sentence2", "Sentence1_marked_1", "Sentence2_marked_1"]
    rows = [
        [*header, "Sentence1_Highlighted_1"],
        ["neutral", "A dog runs.", "A dog wins.", " A dog  *runs.*", "A *dog* *wins*.", "2-Jan"],
        ["entailment", "A cat sits.", "It sits.", "A cat sits.", "It *sits.*", "{}"],
        ["-", "Nobody agreed.", "On this.", "", "", ""],
    ]
    data = read_examples(write_rows(tmp_path / "pairs.csv", rows))
    assert list(map(list_rationale_words, data.examples)) == [["runs.", "dog", "wins."], ["sits."]]
    assert data.examples[0].texts == ("A dog runs.", "A dog wins.")


@pytest.mark.parametrize(
    "rationale",
    [
        *(["art", "fine"], "art|fine", "ART; Fine", '["art", "fine"]'),
        *("start *art* is *fine*", [0, 1, 0, 1], "[0, 1, 0, 1]"),
    ],
)
def test_every_way_to_give_a_rationale_means_the_same(tmp_path, rationale):
    row = {"Text": "start art is fine", "Label": "A", "Rationale": rationale}
    data = read_examples(write_rows(tmp_path / "own.jsonl", [row, OTHER]))
    assert (list_rationale_words(data.examples[0]), data.labels) == (["art", "fine"], ("a", "b"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "x", "label": "a", "rationale": "y"}, "row 1 has a rationale that is not in"),
        ({"text": "x", "label": "a", "rationale": [3, 4]}, "a 0 or 1 for each word"),
        ({"text": "x", "label": ""}, "row 1 has no label"),
        ({"text": "x", "label": "#N/A"}, "row 1 has no label"),
        ({"text": "x", "label": "B"}, "2 to 50 labels"),
        ({"text": "x" * 100_001, "label": "a"}, "over the limit"),
    ],
)
def test_bad_rows_are_named(tmp_path, row, message):
    with pytest.raises(BadInput, match=message):
        read_examples(write_rows(tmp_path / "own.jsonl", [row, OTHER]))


def test_a_long_text_with_many_starred_words_is_read(tmp_path):
    words = [f"w{number}" for number in range(14_000)]
    starred = [word if number % 2 else f"*{word}*" for number, word in enumerate(words)]
    row = {"text": " ".join(words), "label": "a", "rationale": " ".join(starred)}
    example = read_examples(write_rows(tmp_path / "own.jsonl", [row, OTHER])).examples[0]
    assert list_rationale_words(example) == words[::2]


@pytest.mark.parametrize("column", ["label", "rationale"])
def test_a_repeated_column_is_named(tmp_path, column):
    rows = [["text", "label", "rationale", column], ["a b", "a", "a", "b"]]
    with pytest.raises(BadInput, match=f"two columns named '{column}'"):
        read_examples(write_rows(tmp_path / "own.csv", rows))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("aİ*|[] \n😊", min_size=1).filter(str.strip), st.data())
def test_any_part_of_a_text_marks_whole_words_of_it(tmp_path, text, data):
    start = data.draw(st.integers(0, len(text) - 1))
    row = {"text": text, "label": "a", "rationale": (part := text[start : start + 4])}
    words = list_rationale_words(
        read_examples(write_rows(tmp_path / "own.jsonl", [row, OTHER])).examples[0]
    )
    assert bool(words) == bool(part.strip())
    assert set(words) <= set(text.split())


@given(st.integers(0, 99), st.integers(3, 12))
def test_no_premise_is_in_two_parts_and_the_test_examples_stay(seed, size):
    examples = [Example((f"premise {n // 2}", str(n)), "abc"[n % 3], ()) for n in range(120)]
    splitter = DatasetSplitter("pairs", Dataset("own", tuple("abc"), examples), 12)
    split = splitter.build_split(size, seed, needs_validation=True)
    premises = [{example.texts[0] for example in part} for part in split]
    assert len(set.union(*premises)) == sum(map(len, premises))
    assert list(map(len, split)) == [size, size, 12]
    assert {example.label for example in split.training} == set("abc")
    assert split.test == splitter.build_split(3, 0, needs_validation=False).test


def test_a_label_has_one_spelling_and_a_stray_one_is_named(tmp_path):
    labels = ["Good", "good.", "1", "1.0", "godo"]
    data = read_examples(write_rows(tmp_path / "own.csv", [["text", "label"], *enumerate(labels)]))
    assert data.labels == ("1", "godo", "good")
    with pytest.raises(BadInput, match="labelled 'godo'"):
        DatasetSplitter("own", data, 2)
