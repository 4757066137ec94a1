"""A model that changes during or between runs never shares a verdict or a cache entry."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
from case_builders import build_endpoint_entry, open_model
from fake_models import FakeModel
from mock_server import MockServer, respond_with

from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.models import cache
from voirdire.engine.records import Decoding


def rename_after(server, count, name, new):
    calls = iter(range(10**6))

    def generate_response(prompt):
        server.served_names[name] = new if next(calls) >= count else name
        return FakeModel(server.served_names[name])(prompt)

    server.models[name] = generate_response


def test_a_suspect_that_changes_is_stopped_for_good(run_bleu_case, cli, server):
    rename_after(server, 6, "acme", "birch")
    result = run_bleu_case(build_endpoint_entry(server, "acme", concurrency=1))
    assert (result.status, result.suspect["verdict"], result.suspect["queries"]) == (
        1,
        "inconclusive",
        7,
    )
    assert "changed from acme to birch" in result.err
    assert result.suspect["methods"]["bleu"]["responses"] == 3
    again = cli("resume", result.json["session"], "--json")
    assert (again.status, again.suspect["queries"]) == (1, 7)


def test_another_provider_is_recorded_and_is_no_change(run_bleu_case, cli, server):
    with closing(MockServer()) as router:
        for n in range(4):
            reply = {"model": "acme", "provider": f"p{n}", "choices": [{"text": f" Friday {n}"}]}
            router.faults.append(respond_with(200, reply))
        result = run_bleu_case(build_endpoint_entry(router, "acme"))
    exchanges = cli("export", result.json["session"]).json["exchanges"]
    assert (result.status, result.suspect["queries"]) == (0, 14)
    assert {"p0", "p3"} <= {exchange["served_by"] for exchange in exchanges}


def test_a_local_suspect_that_changed_is_not_resumed(run_bleu_case, cli, tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models[0], tmp_path / "suspect")
    session = run_bleu_case({"model": str(folder)}, budget=2).json["session"]
    shutil.copy(Path(tiny_models[1], "model.safetensors"), folder)
    result = cli("resume", session)
    assert (result.status, "has changed" in result.err) == (2, True)


def test_a_base_that_changes_caches_nothing_of_the_other_model(server):
    rename_after(server, 10, "elm", "birch")
    prompts, address = [f"q{n}" for n in range(9)], server.format_address(name="elm")
    with pytest.raises(VoirdireError, match="changed from elm to birch"):
        cache.generate_cached_responses(open_model(address), prompts, Decoding(), print)
    rename_after(server, 10**6, "elm", "")
    responses = cache.generate_cached_responses(open_model(address), prompts, Decoding(), print)
    assert [response.text for response in responses] == list(map(FakeModel("elm"), prompts))
