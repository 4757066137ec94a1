"""The methods that read ordinary text, against plain transcriptions of their algorithms."""

import math
import re
from collections import Counter
from statistics import mean

import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st

from voirdire.engine.methods.likelihood import MAX_WORD_REGRET, compute_word_regret
from voirdire.engine.methods.method import (
    MAX_SCORED_CHARACTERS,
    MAX_SCORED_WORDS,
    truncate_response,
)
from voirdire.engine.methods.ter import Ter


@pytest.fixture
def session(cli, tiny_models):
    """The scores, each base's responses and the suspect's, which is the second base."""
    bases = [argument for folder in tiny_models for argument in ("--base", folder)]
    options = "--methods", "bleu,ter,vsm,likelihood", "--budget", 8, "--max-tokens", 16, "--json"
    run = cli("run", "--suspect", tiny_models[1], *bases, *options)
    exchanges = cli("export", run.json["session"]).json["exchanges"]

    def list_responses(role, model):
        return [e["response"] for e in exchanges if (e["role"], e["model"]) == (role, model)]

    responses = {base: list_responses("base", base) for base in tiny_models}
    return run.suspect, responses, list_responses("suspect", tiny_models[1])


@pytest.mark.parametrize(
    ("method", "metric"), [("bleu", sacrebleu.sentence_bleu), ("ter", sacrebleu.sentence_ter)]
)
def test_algorithm_1(session, method, metric):
    result, bases, suspect = session
    expected = {
        base: mean(metric(b, [s]).score for b, s in zip(texts, suspect, strict=True))
        for base, texts in bases.items()
    }
    assert result["methods"][method]["scores"] == pytest.approx(expected)


@settings(max_examples=25)
@given(st.randoms(use_true_random=True), st.integers(0, 70), st.integers(0, 70))
def test_ter_is_sacrebleus(chance, first, second):
    words = [f"{letter}{n}" for letter in "aAb" for n in range(chance.choice([2, 30]))]
    one, other = (" ".join(chance.choices(words, k=length)) for length in (first, second))
    assert Ter.compute_metric(one, other) == pytest.approx(
        sacrebleu.sentence_ter(one, [other]).score
    )


def test_algorithm_2(session):
    result, bases, suspect = session

    def count_words(text):
        return Counter(re.findall(r"\b\w\w+\b", text.lower()))

    documents = {base: count_words(" ".join(texts)) for base, texts in bases.items()}
    holders = Counter(word for document in documents.values() for word in document)

    def build_vector(count):
        idf = {w: math.log((1 + len(bases)) / (1 + holders[w])) + 1 for w in count if holders[w]}
        length = math.hypot(*(count[word] * idf[word] for word in idf))
        return {word: count[word] * idf[word] / length for word in idf}

    expected = {
        base: mean(
            sum(
                weight * build_vector(document).get(word, 0)
                for word, weight in build_vector(count_words(s)).items()
            )
            for s in suspect
        )
        for base, document in documents.items()
    }
    assert result["methods"]["vsm"]["scores"] == pytest.approx(expected)


def test_a_copy_is_picked_but_passive_methods_never_match(session, tiny_models):
    result = session[0]
    assert {method["pick"] for method in result["methods"].values()} == {tiny_models[1]}
    assert (result["verdict"], result["ranking"][0]) == ("inconclusive", tiny_models[1])


def test_regret_does_not_depend_on_how_words_are_split():
    whole = [(0, 5, 0, 1.0), (5, 11, 0, 2.0)]
    pieces = [(0, 2, 0, 0.25), (2, 5, 0, 0.75), (5, 6, 0, 1.5), (6, 11, 0, 0.5)]
    assert (
        compute_word_regret("hello world", whole)
        == compute_word_regret("hello world", pieces)
        == 1.5
    )
    assert compute_word_regret("hello", [(0, 5, 0, 99)]) == MAX_WORD_REGRET


@given(st.text("ab \n\ud800", max_size=40), st.integers(1, 3000))
def test_the_scored_part_is_capped(text, repeats):
    part = truncate_response(text * repeats)
    assert len(part) <= MAX_SCORED_CHARACTERS
    assert len(part.split()) <= MAX_SCORED_WORDS
    assert (text * repeats).replace("\ud800", "?").startswith(part)
