"""`check`, `--expect` and `compare`: the commands for scripts."""

import random

import pytest
from case_builders import build_fake_case, write_case
from fake_models import WORDS, FakeModel
from hypothesis import given
from hypothesis import strategies as st
from mock_server import respond_with

from voirdire.engine.analysis.drift import DRIFT_ALPHA, run_sign_flip_test
from voirdire.sessions import api


@pytest.fixture
def case(server, tmp_path):
    server.models["child"] = FakeModel("elm", drift=0.2)
    return lambda *names, **settings: write_case(
        tmp_path / "case.toml", build_fake_case(server, names or ["child"], **settings)
    )


def count_requests(server, name="child"):
    return sum(request.body.get("model") == name for request in server.requests)


@pytest.mark.parametrize("reach", ["match", "inconclusive"])
def test_check_says_what_is_within_reach_and_stores_nothing(cli, server, case, reach):
    path = case() if reach == "match" else case(methods=["bleu"])
    found = cli("check", path, "--json").json
    assert (found["reach"], bool(found["obstacles"])) == (reach, reach != "match")
    assert found["suspects"][0]["route"]["continues"]
    assert found["suspects"][0]["queries"] == count_requests(server) <= 4
    assert (found["cost"]["most_queries"], cli("sessions", "--json").json) == (90, [])
    assert api.check(path, yes=True) == found
    assert all(text in cli("check", path).out for text in ("raw text is continued", "Within reach"))


def test_a_suspect_that_does_not_answer_is_found_before_the_bases_are_prepared(
    cli, server, tiny_models
):
    server.fault = respond_with(401, {"error": "bad key"})
    for command in ("check", "run"):
        result = cli(
            command,
            "--suspect",
            server.format_address(),
            "--base",
            tiny_models[0],
            "--methods=bleu",
        )
        assert (result.status, "bad key" in result.err, "Loading" in result.err) == (1, True, False)


@pytest.mark.parametrize(
    ("suspect", "expected", "status"),
    [
        ("child", "ELM", 0),
        ("child", "ash", 3),
        ("child", "none", 3),
        ("other", "none", 0),
        ("other", "elm", 3),
        ("child", "oak", 2),
    ],
)
def test_expect_sets_the_exit_status(cli, case, suspect, expected, status):
    result = cli("run", case(suspect), "--expect", expected)
    assert (result.status, bool(result.out)) == (status, status != 2)


@pytest.mark.parametrize("expected", ["none", "elm"])
def test_an_inconclusive_run_is_undecided(cli, case, expected):
    assert cli("run", case(budget=3), "--expect", expected).status == 4
    assert cli("resume", "latest", "--expect", expected).status == 4


def test_a_wrong_verdict_outranks_an_undecided_one(cli, server, case):
    server.models["mute"] = lambda _: " "
    assert cli("run", case("mute", "child"), "--expect", "ash").status == 3


def test_check_takes_no_expectation(cli, server, case):
    with pytest.raises(SystemExit, match="2"):
        cli("check", case(), "--expect", "elm")
    assert server.requests == []


def test_many_suspects_get_a_table_first_and_one_short_line(cli, case):
    names = [f"suspect-{n}" for n in range(50)]
    lines = cli("run", case(*names, methods=["bleu"], budget=3)).out.splitlines()
    assert [line.split()[0] for line in lines[:51]] == ["suspect", *names]
    _, line = cli("sessions").out.splitlines()
    assert (len(line) < 80, "50 inconclusive" in line) == (True, True)


@pytest.mark.parametrize("methods", [["inheritance", "bleu"], ["bleu"]])
@pytest.mark.parametrize("samples", [False, True])
def test_compare_finds_a_change_since_the_last_session(cli, server, case, samples, methods):
    chance = random.Random(0)

    def run_session(words):
        def generate_text(prompt):
            return "".join((chance if samples else random.Random(prompt)).choices(words, k=12))

        server.models["child"] = generate_text
        path = case(methods=methods, budget=24, probes=20 if samples else 3)
        path.write_text(path.read_text().replace("seed = 1\n", ""))
        return cli("run", path, "--json").json["session"]

    first, same, changed = (
        run_session(WORDS[:60]),
        run_session(WORDS[:60]),
        run_session(WORDS[30:90]),
    )
    assert cli("compare", first).status == 2
    assert cli("compare", same, "--fail-on-change").status == 0
    assert cli("compare", changed).status == 0
    result = cli("compare", changed, "--json", "--fail-on-change")
    assert (result.status, result.json["changed"], result.suspect["earlier"]) == (3, True, same)
    assert (result.suspect["chance"] is not None) == samples
    assert api.compare(same, changed) == result.json


def test_the_sampled_test_keeps_its_stated_error():
    chance = random.Random(1)

    def generate_text(topic):
        return "".join(chance.choices(WORDS[topic : topic + 30], k=chance.randint(1, 12)))

    trials = ([(generate_text(9 * n), generate_text(9 * n)) for n in range(12)] for _ in range(400))
    assert sum(run_sign_flip_test(pairs) <= DRIFT_ALPHA for pairs in trials) <= 9


@given(st.lists(st.tuples(st.text(max_size=20), st.text(max_size=20)), min_size=1, max_size=9))
def test_the_sampled_test_does_not_depend_on_which_session_is_first(pairs):
    assert (
        0
        < run_sign_flip_test(pairs)
        == pytest.approx(run_sign_flip_test([p[::-1] for p in pairs]), abs=0.02)
    )
