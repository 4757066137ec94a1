"""A real llama-server with SmolLM2-135M-Instruct at 4 bits. `make llama` starts it."""

import os

import pytest

BASE = "HuggingFaceTB/SmolLM2-135M"
ROUTES = {"completion": "llamacpp", "prefill": "llamacpp-chat", "chat": "openai-chat"}


@pytest.mark.llama
@pytest.mark.parametrize("logprobs", [0, 20])
@pytest.mark.parametrize("mode", ROUTES)
def test_the_served_model_is_matched_to_its_base(cli, monkeypatch, mode, logprobs):
    monkeypatch.setenv("VOIRDIRE_HOME", os.environ["LLAMA_HOME"])
    suspect = f"{ROUTES[mode]}:default@{os.environ['LLAMA_URL']}"
    options = "--seed=1", "--methods=inheritance", f"--logprobs={logprobs}", "--json"
    run = cli("run", "--base", BASE, "--suspect", suspect, *options)
    print(mode, logprobs, run.suspect["queries"], "queries:", run.suspect["reason"])
    assert (run.suspect["verdict"], run.suspect["base"]) == ("match", BASE)
    assert cli("export", run.json["session"]).json["exchanges"][-1]["mode"] == mode


@pytest.mark.llama
@pytest.mark.parametrize("mode", ROUTES)
def test_its_tokenizer_is_named_in_four_queries(cli, mode):
    suspect = f"{ROUTES[mode]}:default@{os.environ['LLAMA_URL']}"
    base = f"llamacpp:base@{os.environ['LLAMA_URL']}"
    found = cli("check", "--base", base, "--suspect", suspect, "--methods=tokenizer", "--json")
    assert (found.suspect["tokenizer"], found.suspect["queries"]) == ("SmolLM", 4)
