"""Verdicts from a log alone."""

import json
import random
import uuid
from functools import partial

import numpy as np
import pytest
from fake_models import WORDS
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from phrasing_simulation import SCENARIOS, measure_match_rate, simulate_scores

from voirdire.engine.evidence.phrasing import betting, ngram_overlap
from voirdire.engine.methods.ter import Ter

BASES = ["ash", "elm", "fir", "oak", "yew", "bay"]


def generate_clauses(owner, prompt):
    chance = random.Random(f"{owner} {prompt}")
    return ["".join(chance.choices(WORDS, k=6)) for _ in range(12)]


def generate_response(name, prompt, parent="", kept=0.0):
    """Its own clauses, some that any model may use, and some of its parent's."""
    chance = random.Random(f"{name} chooses {prompt}")
    common = chance.sample([*generate_clauses(n, prompt) for n in "wxyz"], 6)
    inherited = [c for c in generate_clauses(parent, prompt)[:6] if chance.random() < kept]
    return ".".join(generate_clauses(name, prompt)[:6] + common + inherited)


@pytest.fixture
def run(cli, tmp_path):
    def run_transcript(suspects, bases=BASES, prompts=80, methods="phrasing,vsm"):
        models = [(b, "base", "", 0) for b in bases] + [
            (n, "suspect", *s) for n, s in suspects.items()
        ]
        rows = (
            {
                "model": m,
                "role": role,
                "prompt": f"q{n}",
                "response": generate_response(m, n, *line),
            }
            for m, role, *line in models
            for n in range(prompts)
        )
        (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return cli("run", "--transcript", log, f"--methods={methods}", "--json")

    return run_transcript


def test_a_child_is_matched_and_a_sibling_and_a_stranger_are_not(run, cli):
    result = run({"child": ("elm", 0.5), "sibling": ("elm", 0.04), "stranger": ("", 0)})
    child, sibling, stranger = result.json["suspects"]
    assert (child["verdict"], child["base"]) == ("match", "elm")
    assert "training on that model's outputs" in child["reason"]
    assert (sibling["verdict"], sibling["ranking"][0]) == ("inconclusive", "elm")
    assert (stranger["verdict"], bool(stranger["steadiness"])) == ("inconclusive", True)
    assert "What phrasing found" in cli("export", result.json["session"], "--format=html").out


@pytest.mark.parametrize("few", [{"bases": BASES[:3]}, {"prompts": 20}])
def test_too_few_rivals_or_prompts_give_no_match(run, few):
    child = run({"child": ("elm", 0.9)}, **few).suspect
    assert (child["verdict"], child["ranking"][0]) == ("inconclusive", "elm")
    assert "A match from a log needs" in child["reason"]


def test_a_slow_method_samples_a_long_log_and_says_so(run, monkeypatch):
    monkeypatch.setattr(Ter, "max_transcript_responses", 60)
    ter = run({"child": ("elm", 0.5)}, methods="ter").suspect["methods"]["ter"]
    assert (ter["sample"], ter["responses"]) == (10, 10)


@pytest.fixture
def run_writers(cli, tmp_path):
    """Run a log whose responses come from a function of the prompt's number for each model."""

    def run_log(suspect, bases, prompt_count=80):
        writers = [("acme", "suspect", suspect), *((name, "base", w) for name, w in bases.items())]
        rows = (
            {"model": model, "role": role, "prompt": f"q{number}", "response": write(number)}
            for model, role, write in writers
            for number in range(prompt_count)
        )
        (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return cli("run", "--transcript", log, "--methods=phrasing", "--json")

    return run_log


GENERATORS = {name: partial(generate_response, name) for name in BASES}
INDEPENDENT_MODEL, CHILD = (
    partial(generate_response, "stranger"),
    partial(generate_response, "child", parent="elm", kept=0.5),
)


def create_request_id(*seed):
    return uuid.UUID(int=random.Random(repr(seed)).getrandbits(128))


@pytest.mark.parametrize(
    "template",
    [
        "",
        "Error: too many requests",
        "Request {id} for q{n} failed at 2026-01-01T10:{n}:00Z, retry",
    ],
)
def test_blank_or_canned_bases_are_not_counted_and_are_named(run_writers, template):
    failed = {
        name: lambda n, name=name: template.format(id=create_request_id(name, n), n=n)
        for name in BASES[2:]
    }
    result = run_writers(INDEPENDENT_MODEL, GENERATORS | failed)
    assert result.suspect["verdict"] == "inconclusive"
    for text in (result.suspect["reason"], " ".join(result.json["warnings"])):
        assert "blank, canned or under 4 words: fir, oak, yew, bay." in text
        assert "Here 2 answer 80" in text


def test_one_failed_base_does_not_prevent_a_match(run_writers):
    suspect = run_writers(CHILD, GENERATORS | {"bay": lambda _: ""}).suspect
    assert (suspect["verdict"], suspect["base"]) == ("match", "elm")


def test_a_base_is_compared_with_a_rival_only_where_both_respond(run_writers):
    """Wherever the suspect resembles elm, oak failed, so it might resemble oak as much."""

    def write_suspect(number):
        return (
            generate_response("acme", number, "elm", 0.9)
            if number % 5 < 2
            else INDEPENDENT_MODEL(number)
        )

    def write_oak(number):
        return "" if number % 5 < 2 else generate_response("oak", number)

    assert run_writers(write_suspect, GENERATORS, 300).suspect["verdict"] == "match"
    bases = GENERATORS | {"oak": write_oak}
    assert run_writers(write_suspect, bases, 300).suspect["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    "copy_text",
    [str, str.upper, lambda text: text[:200], lambda text: f"{text} Was this of any help?"],
)
def test_copies_of_a_base_count_as_one_and_are_named(run_writers, copy_text):
    copies = dict.fromkeys(BASES[2:], lambda number: copy_text(generate_response("ash", number)))
    suspect = run_writers(CHILD, GENERATORS | copies).suspect
    assert suspect["verdict"] == "inconclusive"
    assert "count as one: ash, fir, oak, yew, bay." in suspect["reason"]


@pytest.mark.parametrize(("length", "label"), [(None, "elm"), (300, "elm or elm-copy")])
def test_a_parent_that_is_recorded_twice_is_matched(run_writers, length, label):
    bases = GENERATORS | {"elm-copy": lambda number: generate_response("elm", number)[:length]}
    suspect = run_writers(CHILD, bases).suspect
    assert (suspect["verdict"], suspect["base"]) == ("match", label)
    assert "count as one: elm, elm-copy." in suspect["reason"]


def test_bases_whose_text_resembles_no_other_are_no_control(run_writers):
    noise = {name: lambda n, name=name: ".".join(generate_clauses(name, n)) for name in BASES}
    suspect = run_writers(INDEPENDENT_MODEL, noise | {"elm": GENERATORS["elm"]}, 200).suspect
    assert suspect["verdict"] == "inconclusive"
    assert "These share almost none: ash, fir, oak, yew, bay." in suspect["reason"]
    assert run_writers(noise["elm"], noise).suspect["verdict"] == "match"


@pytest.mark.parametrize(
    "template",
    ["{text} Let me know if you need more.", "Sure thing, friend! {text}", "{text} [trace {id}]"],
)
def test_boilerplate_shared_with_one_base_adds_no_hit(run_writers, template):
    def run_with_template(template):
        def write_response(name, number, template="{text}"):
            # Every model starts and ends alike, so n-grams that overlap the boilerplate agree too.
            start, end = ("".join(random.Random(f"{number}{k}").sample(WORDS, 3)) for k in "ab")
            text = f"{start}{generate_response(name, number)}{end}"
            return template.format(text=text, id=create_request_id(number))

        bases = {name: partial(write_response, name) for name in BASES}
        bases["elm"] = partial(write_response, "elm", template=template)
        suspect = run_writers(partial(write_response, "acme", template=template), bases).suspect
        return suspect["verdict"], suspect["findings"]["phrasing"][1]["estimate"]

    verdict, estimate = run_with_template(template)
    assert verdict == "inconclusive"
    assert estimate == pytest.approx(run_with_template("{text}")[1], abs=0.01)


def test_repeated_exchanges_count_once(run_writers):
    def repeat_responses(write):
        return lambda number: f"{write(number % 10)} [request {number}]"

    bases = {name: repeat_responses(write) for name, write in GENERATORS.items()}
    suspect = run_writers(repeat_responses(CHILD), bases).suspect
    assert suspect["verdict"] == "inconclusive"
    assert "in 10 answers" in suspect["reason"]
    assert "Repeated exchanges count once: for 70 of 80 prompts" in suspect["reason"]


def test_a_truncated_base_gains_nothing_from_openings_that_all_models_share(run_writers):
    def write_response(name, number):
        opening = generate_clauses(
            random.Random(f"{name} opens {number}").choice("01234567"), number
        )[0]
        return f"{opening}.{generate_response(name, number)}"

    bases = {name: partial(write_response, name) for name in BASES}
    bases["elm"] = lambda number: write_response("elm", number)[:40]
    finding = run_writers(partial(write_response, "acme"), bases, 300).suspect["findings"][
        "phrasing"
    ][1]
    assert finding["estimate"] < 0.5


def test_a_base_that_another_resembles_gets_a_higher_bar():
    lines = [*((base, "", 0) for base in BASES), ("twin", "elm", 0.6)]
    responses = {f"q{n}": [generate_response(m, n, *rest) for m, *rest in lines] for n in range(60)}
    leads = ngram_overlap.measure_leads(ngram_overlap.build_index(responses))
    assert leads[1] > 3 > leads[0]


@pytest.mark.parametrize(("prompt_count", "trial_count"), [(200, 300), (3000, 200)])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_error_rate_holds_for_a_lead_at_the_threshold(scenario, prompt_count, trial_count):
    assert measure_match_rate(SCENARIOS[scenario], prompt_count, trial_count) <= 0.01


@pytest.mark.parametrize(("scenario", "prompt_count"), [("sparse hits", 3000), ("dense hits", 100)])
def test_a_lead_of_twice_the_threshold_is_found(scenario, prompt_count):
    assert measure_match_rate(SCENARIOS[scenario], prompt_count, 50, lead=4) >= 0.9


def test_the_interval_covers_the_true_share():
    rng, scenario = np.random.default_rng(0), SCENARIOS["hits in passages"]
    intervals = [betting.compute_interval(simulate_scores(rng, scenario, 500)) for _ in range(60)]
    assert np.mean([low < 2 / 3 < high for low, high in intervals]) >= 0.95
    assert max(high - low for low, high in intervals) < 0.3


@given(arrays(int, (40, 3), elements=st.integers(0, 30)), st.floats(2, 5), st.integers(0, 20))
def test_the_e_value_exceeds_one_only_with_an_estimate_above_the_bar(hits, lead, extra_hits):
    hits[:, 0] += extra_hits
    scores = betting.build_paired_scores(
        hits, np.full(hits.shape, 50), np.ones(hits.shape, bool), 0
    )
    if betting.compute_e_value(scores, lead) > 1 + 1e-9:
        assert scores.compute_fractions().min() > lead / (1 + lead)
        assert hits[:, 0].sum() > lead * hits[:, 1:].sum(0).max()
