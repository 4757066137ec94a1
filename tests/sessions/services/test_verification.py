"""`verify`, and `resume`'s check of the models that a verdict rests on."""

import hashlib
import json
import shutil
from pathlib import Path

import model_builders
import pytest
from case_builders import build_endpoint_entry, build_fake_case, write_case
from fake_models import FakeModel
from hypothesis import given
from hypothesis import strategies as st

from voirdire.engine.records import Finding
from voirdire.engine.runner.differences import find_differences
from voirdire.sessions import api

KEY = "sk-sesame-1234"


def build_local_case(directory, **settings):
    # A smaller range gives a lower loss, and a match needs a stronger sibling.
    base, *references = (
        model_builders.build_model(
            directory / f"model{n}", seed=n, initializer_range=0.15 if n == 1 else 0.25
        )
        for n in range(4)
    )
    return {
        "bases": [{"model": base, "name": "ours", "parent": "none"}],
        "suspects": [{"model": base, "name": "theirs"}],
        "fillers": [
            {"model": model, "sibling_of": "ours", "parent": "none"} for model in references
        ],
        "default_fillers": False,
        "methods": ["inheritance", "likelihood", "bleu", "vsm"],
        "budget": 40,
        "max_tokens": 40,
        "seed": 1,
    } | settings


@pytest.fixture(scope="module")
def honest_text(tmp_path_factory):
    """The session file of a match on local models."""
    directory = tmp_path_factory.mktemp("sender")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOIRDIRE_HOME", str(directory / "home"))
        result = api.run(**build_local_case(directory))
        assert result["suspects"][0]["verdict"] == "match", result["suspects"][0]["reason"]
        return api.export(result["session"], "session")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "received.session"


def find_last(document, tag, **fields):
    events = (e for e in reversed(document["events"]) if e["event"] == tag)
    return next(event for event in events if fields.items() <= event.items())


def get_verdict(document):
    return find_last(document, "judged")["verdict"]


def get_finding(document):
    return find_last(document, "weighed", method="inheritance")["findings"][0]


def multiply_field(record, key, factor):
    record[key] *= factor


def clear_responses(document):
    for event in document["events"]:
        if event["event"] == "exchange":
            event["response"] = {"text": ""}


def delete_responses(document):
    document["events"] = [e for e in document["events"] if e["event"] not in ("exchange", "scored")]


def negate_token_values(document):
    for row in find_last(document, "weighed", method="inheritance")["parts"].values():
        row[0] = [[start, end, -value] for start, end, value in row[0]]


FORGERIES = {
    "outcome": lambda d: get_verdict(d).update(verdict="none"),
    "matched base": lambda d: get_verdict(d).update(base="another"),
    "e-value": lambda d: multiply_field(get_verdict(d), "evidence", 100),
    "family": lambda d: get_verdict(d).update(family="Llama"),
    "reason": lambda d: get_verdict(d).update(reason="It is a copy."),
    "finding's e-value": lambda d: multiply_field(get_finding(d), "odds", 100),
    "estimate": lambda d: multiply_field(get_finding(d), "estimate", 1.1),
    "interval": lambda d: get_finding(d).update(interval=[0.999, 1.0]),
    "threshold": lambda d: get_finding(d).update(bar=0.1),
    "base's name": lambda d: find_last(d, "prepared")["cards"][0].update(name="another"),
    "base's hash": lambda d: find_last(d, "prepared")["cards"][0].update(weights="0" * 32),
    "revision": lambda d: find_last(d, "prepared")["cards"][0].update(revision="607a30d"),
    "reference's name": lambda d: find_last(d, "prepared")["fillers"][0].update(name="gpt2-xl"),
    "reference's hash": lambda d: find_last(d, "prepared")["fillers"][0].update(weights="0" * 32),
    "notes": lambda d: find_last(d, "prepared").update(notes=["It was compared with 50 models."]),
    "meaning": lambda d: find_last(d, "prepared")["columns"][0].update(meaning="Proof of theft."),
    "passive score": lambda d: find_last(d, "scored", method="bleu").update(scores=[3.0]),
    "token values": negate_token_values,
    "blank responses": clear_responses,
    "no responses": delete_responses,
}


def test_an_honest_file_is_verified_in_a_new_home(cli, honest_text, path):
    path.write_text(honest_text)
    result, stored = cli("verify", path, "--json"), cli("export", path).json
    assert (result.status, result.json["differences"], result.json["unverifiable"]) == (0, [], [])
    assert result.json["fillers"] == stored["fillers"] != []
    assert result.suspect["evidence"] == pytest.approx(stored["suspects"][0]["evidence"], rel=0.01)


@pytest.mark.parametrize("forgery", FORGERIES)
def test_an_edited_file_fails(cli, honest_text, path, forgery):
    FORGERIES[forgery](document := json.loads(honest_text))
    path.write_text(json.dumps(document))
    result = cli("verify", path)
    assert result.status == 3, result.err
    assert "as it was stored" not in result.err


def test_a_base_that_is_relabelled_everywhere_is_not_verified(cli, honest_text, path):
    path.write_text(honest_text.replace("ours", "openai-community/gpt2"))
    result = cli("verify", path)
    assert result.status in (3, 4)
    assert "The name openai-community/gpt2 stands for" in result.err
    assert "model0" in cli("export", path, "--format=html").out.partition("</section>")[0]


@pytest.mark.parametrize("has_flag", [True, False], ids=["current", "0.3.0"])
def test_a_redacted_file_is_unverifiable(cli, honest_text, path, has_flag):
    path.write_text(honest_text)
    document = json.loads(cli("export", path, "--format=session", "--redact").out)
    path.write_text(json.dumps(document | {"redacted": has_flag}))
    result = cli("verify", path)
    assert result.status == 4
    assert "redacted file cannot be verified" in result.err


def test_figures_of_another_version_are_unverifiable(cli, honest_text, path):
    document = json.loads(honest_text)
    for event in document["events"]:
        if event.get("method") == "inheritance":
            event["version"] = 0
    path.write_text(json.dumps(document))
    result = cli("verify", path)
    assert (result.status, "MATCH ours" in result.out) == (4, True)
    assert "version 0 of inheritance" in result.err


def test_missing_weights_are_unverifiable(cli, honest_text, path):
    path.write_text(honest_text.replace("model0", "no/such/model"))
    assert cli("verify", path).status == 4


@pytest.mark.parametrize("layout", [str, lambda text: json.dumps(json.loads(text), indent=1)])
def test_a_report_has_the_hash_of_the_file_that_it_was_made_from(cli, honest_text, path, layout):
    path.write_text(layout(honest_text))
    assert hashlib.sha256(path.read_bytes()).hexdigest() in cli("export", path, "--format=html").out


@pytest.mark.parametrize("base_count", [2, 5])
def test_a_log_with_recorded_bases_is_verified(cli, tmp_path, path, base_count):
    models = [(f"base{n}", "base", FakeModel(f"base{n}")) for n in range(base_count)]
    rows = [
        f"{name},{role},prompt {n},{model(f'prompt {n}')}"
        for name, role, model in (*models, ("acme", "suspect", FakeModel("base0", drift=0.1)))
        for n in range(40)
    ]
    (log := tmp_path / "log.csv").write_text("\n".join(["model,role,prompt,response", *rows]))
    cli("run", "--transcript", log, "--methods", "inheritance,phrasing,bleu,ter,vsm")
    path.write_text(cli("export", "latest", "--format=session").out)
    result = cli("verify", path)
    assert result.status == 0, result.err


def test_verify_needs_no_key_for_the_suspect(cli, server, tmp_path, path, monkeypatch):
    monkeypatch.setenv("VENDOR_KEY", KEY)
    settings = build_local_case(tmp_path, suspects=[build_endpoint_entry(server, "acme")], budget=8)
    case = write_case(tmp_path / "case.toml", settings)
    cli("run", case, "--key-env", "VENDOR_KEY")
    path.write_text(cli("export", "latest", "--format=session").out)
    monkeypatch.delenv("VENDOR_KEY")
    monkeypatch.setenv("VOIRDIRE_HOME", str(tmp_path / "recipient"))
    server.requests.clear()
    result = cli("verify", path)
    assert (result.status, server.requests) == (0, []), result.err


@pytest.fixture
def served_session(cli, server, tmp_path, path, monkeypatch):
    """Write a session whose base has a key, and leave the grant for that key in this home."""
    monkeypatch.setenv("MY_KEY", KEY)
    settings = build_fake_case(
        server, ["elm"], [build_endpoint_entry(server, "elm", key_env="MY_KEY")]
    )
    cli("run", write_case(tmp_path / "case.toml", settings), "--key-env", "MY_KEY")
    path.write_text(cli("export", "latest", "--format=session").out)
    server.requests.clear()


def count_keys(server):
    return sum("Authorization" in request.headers for request in server.requests)


@pytest.mark.usefixtures("served_session")
def test_an_imported_file_gets_no_request_and_no_key_without_permission(cli, server, path):
    for options in ([], ["--key-env", "MY_KEY"]):
        result = cli("verify", path, *options)
        assert (result.status, server.requests) == (4, [])
        assert "elm is unverifiable" in result.err
    result = cli("verify", path, "--contact-servers", "--json")
    assert (result.status, result.json["differences"], result.suspect["base"]) == (4, [], "elm")
    assert count_keys(server) == 0 < len(server.requests)
    cli("verify", path, "--contact-servers", "--key-env", "MY_KEY")
    assert count_keys(server) > 0


@pytest.mark.usefixtures("served_session")
@pytest.mark.parametrize("name", ["elm", "fir"], ids=["base", "reference model"])
def test_a_replaced_served_model_fails_verify_and_resume(cli, server, name):
    assert cli("verify", "latest").status == 0
    server.models[name] = FakeModel("another")
    assert cli("verify", "latest").status == 3
    assert cli("resume", "latest").status == 2


def test_a_replaced_reference_model_is_not_resumed(cli, tmp_path):
    case = write_case(tmp_path / "case.toml", build_local_case(tmp_path, methods=["inheritance"]))
    before = cli("run", case, "--json").json
    replacement = model_builders.build_model(tmp_path / "replacement", seed=9)
    shutil.copy(Path(replacement, "model.safetensors"), tmp_path / "model2")
    result = cli("resume", "latest")
    assert result.status == 2
    assert "model2 has changed" in result.err
    assert cli("export", "latest").json["fillers"] == before["fillers"]


@given(st.floats(1, 1e30), st.floats(0, 1), st.floats(-0.004, 0.004))
def test_rounding_is_no_difference_and_a_real_change_is_one(e_value, estimate, error):
    def build_finding(e_value, estimate, name="Llama-3.1-8B"):
        return Finding("base", f"{name} explains {estimate:.2f}.", e_value, estimate=estimate)

    def count_differences(*arguments):
        stored = build_finding(*arguments)
        return len(list(find_differences("finding", stored, build_finding(e_value, estimate))))

    assert count_differences(e_value * 1.15, estimate + error) == 0
    assert count_differences(e_value * 100, estimate) == 1
    assert count_differences(float("nan"), estimate) == 1
    assert count_differences(e_value, estimate + 0.1) == 2
    assert count_differences(e_value, estimate, "Llama-3.2-8B") == 1
