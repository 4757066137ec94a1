"""A key in an endpoint's path is sent, and never stored or shown."""

import json
import random
import string
from contextlib import closing

import pytest
from case_builders import build_fake_case, open_model, write_case
from mock_server import MockServer

from voirdire.engine.case.credentials import redact_case, redact_model_url
from voirdire.engine.case.endpoint_url import parse_endpoint
from voirdire.engine.case.loader import load_resume_credentials
from voirdire.engine.case.permissions import assign_keys, list_missing_permissions
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.errors import BadInput

KEY = "sk-qrs789tuv012wxy345"


@pytest.mark.parametrize(
    ("path", "secret"),
    [
        ("/{}/v1", KEY),
        ("/{}", "hf_AbCdEfGhIjKl"),
        ("/gateway/{}/openai", "3f2a9c1e-7b44-4e0d-9a51-102938475610"),
        ("/v1/{}", "AIzaSyB-x4Qm_7Lp-Zr2Tk"),
        ("/bot{}/v1", "4410:kqzvXbmrtLwpdnhc"),
        ("/team_{}/v1", "a81bc0de99f2"),
        ("/token/{}/v1", "opensesame"),
        ("/v1;api_key={}", "opensesame"),
    ],
)
def test_a_key_in_the_path_is_hidden(path, secret):
    shown = redact_model_url(f"openai:m@https://host.example{path.format(secret)}")
    assert secret not in shown
    assert redact_model_url(shown) == shown


@pytest.mark.parametrize(
    "address",
    [
        "https://host.example/team/v1/chat/completions",
        "https://host.example/v1beta/openai/",
        "https://host.example/Meta-Llama-3.1-8B-Instruct/v1",
        "https://host.example/openai/deployments/gpt4omini2024prod",
        "https://host.example/hf-inference/models/org/Qwen3-30B-A3B-Instruct",
        "llama31instruct8b@https://host.example/llama31instruct8b/v1",
    ],
)
def test_an_ordinary_path_is_kept(address):
    assert redact_model_url(address) == address


@pytest.mark.parametrize(
    "alphabet", [string.ascii_letters + string.digits + "-_", "0123456789abcdef", string.digits]
)
def test_generated_keys_are_recognized(alphabet):
    generator = random.Random(0)
    for _ in range(200):
        key = "".join(generator.choices(alphabet, k=generator.randint(32, 64)))
        assert key in parse_endpoint(f"https://host.example/{key}/v1").list_path_secrets()


def test_a_key_in_the_path_is_in_no_file_output_or_export(cli, server, home, tmp_path):
    with closing(MockServer(acme=lambda _: f" you asked /{KEY}/v1")) as vendor:
        address = f"openai:acme@{vendor.url}/{KEY}/v1"
        settings = build_fake_case(server, [{"model": address}], methods=["bleu"], budget=4)
        (tmp_path / "queries.txt").write_text("one\ntwo\n")
        case_path = write_case(tmp_path / "case.toml", settings | {"queries": "queries.txt"})
        outcomes = [cli("run", case_path, "--json", "--send-files")]
        session = outcomes[0].json["session"]
        outcomes += [cli("resume", session, "--address", address), cli("sessions")]
        outcomes += [
            cli("export", session, "--format", export_format)
            for export_format in ("json", "csv", "html", "session")
        ]
    assert {request.path for request in vendor.requests} == {f"/{KEY}/v1/completions"}
    assert {outcome.status for outcome in outcomes} == {0}
    assert not any(KEY in outcome.out + outcome.err for outcome in outcomes)
    assert not any(KEY.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert "--address" in cli("resume", session).err


def test_a_reference_to_an_entry_by_its_address_is_hidden_too():
    address = f"vllm:m@https://host.example/{KEY}"
    filler = ModelConfig("org/other", sibling_of=address, parent=address)
    case, _ = redact_case(Case(bases=(ModelConfig(address),), references=(filler,)))
    assert (
        case.references[0].sibling_of == case.references[0].parent == case.bases[0].label != address
    )


def test_a_permission_for_one_hidden_tenant_does_not_extend_to_another(monkeypatch):
    monkeypatch.setenv("KEY", "sesame-1234")
    granted_case, other_case = (
        Case(suspects=(ModelConfig(f"https://host.example/{tenant}/v1", key_env="KEY"),))
        for tenant in ("a81bc0de99f2", "77e0c3b1d4aa")
    )
    assert list_missing_permissions(redact_case(assign_keys(granted_case, ["KEY"]))[0]) == []
    assert len(list_missing_permissions(redact_case(other_case)[0])) == 1


def test_a_permission_and_a_session_stored_with_the_whole_path_still_work(home, monkeypatch):
    monkeypatch.setenv("KEY", "sesame-1234")
    server_url = "https://host.example/a81bc0de99f2"
    home.mkdir()
    (home / "grants.json").write_text(json.dumps([["KEY", server_url]]))
    stored = Case(suspects=(ModelConfig(f"{server_url}?token=***", key_env="KEY"),))
    assert list_missing_permissions(stored) == []
    access = load_resume_credentials(stored, address=[f"{server_url}?token=abcdef"])
    assert access.restore_secrets(stored.suspects[0]).model == f"{server_url}?token=abcdef"


def test_a_listed_model_name_that_was_hidden_is_not_requested(server):
    name = "llama31instruct8b"
    server.get_faults.append(lambda handler: handler.send_reply(200, {"data": [{"id": name}]}))
    with pytest.raises(BadInput, match="auto:NAME@URL"):
        open_model(f"{server.url}/{name}/v1").resolve_identity()
    assert open_model(f"auto:{name}@{server.url}/{name}/v1").endpoint_capabilities.model == name
