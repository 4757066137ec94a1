"""The console, driven by its keys, with a real worker process behind it."""

import pytest
from case_builders import build_endpoint_entry, build_fake_case
from fake_models import FakeModel
from mock_server import stall_response
from pilot_helpers import (
    build_passive_case,
    get_screen_text,
    open_console,
    start_session,
    submit_dialog,
    wait_for_text,
    wait_until,
)
from textual.widgets import Input

from voirdire.engine.case.presets import load_preset

HOSTILE = [
    "[/INST]",
    "[@click=app.quit]x[/]",
    "\x1b[2J\x1b]0;title\x07\r",
    "你好 🙂 \u202eab",
    "\ud800",
    "",
    "word " * 20_000,
]


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
async def test_one_key_reaches_a_verdict_and_replay_shows_the_same(server, size):
    server.models["acme"] = FakeModel("elm", 0.1)
    settings = build_fake_case(server, [build_endpoint_entry(server, "acme", parent="an elm")])
    async with open_console(settings, size) as pilot:
        await start_session(pilot, "a")
        await wait_for_text(pilot, "Ready")
        await wait_for_text(pilot, "MATCH elm")
        live = get_screen_text(pilot).splitlines()[:7]
        assert "MATCH elm" in live[1]
        await pilot.press("r", "G")
        await wait_for_text(pilot, "Paused")
        await wait_until(pilot, lambda: get_screen_text(pilot).splitlines()[:7] == live)
        assert "an elm" not in get_screen_text(pilot)
        await pilot.press("v")
        await wait_for_text(pilot, "an elm")


async def test_a_typed_query_goes_to_one_suspect_or_all(server):
    def list_receivers(prompt):
        return {r.body["model"] for r in server.requests if r.body["prompt"] == prompt}

    async with open_console(build_passive_case(server, ["acme", "beta"])) as pilot:
        await start_session(pilot, "i", *"one", "enter")
        await wait_for_text(pilot, "Ready")
        await pilot.press("ctrl+t", *"two", "enter")
        await wait_for_text(pilot, "4 of 30 queries")
        await wait_for_text(pilot, "Ready")
        assert f"elm▸{FakeModel('elm')('two')}" in get_screen_text(pilot)
    assert list_receivers("one") == {"acme", "ash", "elm"}
    assert list_receivers("two") == {"acme", "beta", "ash", "elm"}


async def test_model_text_stays_text(server):
    server.models["acme"] = lambda p: HOSTILE[int(p)] if p.isdigit() else FakeModel("")(p)
    glimpses = ["[/INST]", "[@click=app.quit]x[/]", "␛[2J", "你好", "�", "(empty)", "word word"]
    async with open_console(build_passive_case(server)) as pilot:
        await start_session(pilot, "i", "x", "enter")
        for number, glimpse in enumerate(glimpses):
            await pilot.press(str(number), "enter")
            await wait_for_text(pilot, f"query▸{number}")
            assert glimpse in get_screen_text(pilot)
            assert not set(get_screen_text(pilot)) & set("\x1b\x07\r\u202e\ud800")
        await wait_for_text(pilot, "Ready")
        answers = pilot.app.screen.state.suspect_states["acme"].exchanges[-len(HOSTILE) :]
        assert [exchange.response.text for exchange in answers] == HOSTILE


async def test_pause_stop_and_a_batch_from_the_bank(server):
    async with open_console(
        build_passive_case(server, [build_endpoint_entry(server, "acme", rate=10)], budget=90)
    ) as pilot:
        await start_session(pilot, "a")
        await wait_for_text(pilot, "bank ·")
        await pilot.press("a")
        await wait_for_text(pilot, "Ready")
        spent = pilot.app.screen.state.suspect_states["acme"].budget_used
        await pilot.press("b")
        await wait_for_text(pilot, f"12 of its {90 - spent} remaining")
        await pilot.press("enter")
        await wait_for_text(pilot, f"{spent + 12} of 90")
        await wait_for_text(pilot, "Ready")
        server.fault = stall_response
        await pilot.press("a")
        await wait_for_text(pilot, "Asking acme")
        await pilot.press("escape")
        await wait_for_text(pilot, "Stopped")


async def test_the_console_outlives_its_worker(server):
    async with open_console(
        build_passive_case(server, [build_endpoint_entry(server, "acme", rate=20)])
    ) as pilot:
        await start_session(pilot, "a")
        await wait_for_text(pilot, "bank ·")
        pilot.app.screen._worker_client.kill()
        await wait_for_text(pilot, "The worker stopped")
        await start_session(pilot, "a")
        await wait_for_text(pilot, "30 of 30")


async def test_the_form_tests_and_adds_an_endpoint(server):
    async with open_console(build_passive_case(server, [])) as pilot:
        await pilot.press("n")
        await pilot.click("#add")
        await wait_for_text(pilot, "must start with http")
        pilot.app.screen.query_one("#url", Input).value = server.url
        pilot.app.screen.query_one("#name", Input).value = "vendor"
        await pilot.click("#test")
        await wait_for_text(pilot, "It answers")
        await pilot.click("#add")
        await wait_for_text(pilot, "Added vendor")
        await start_session(pilot, "a")
        await wait_for_text(pilot, "30 of 30")


async def test_a_case_file_sends_no_key_unasked(server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sesame-1234")
    async with open_console(
        build_passive_case(server, [build_endpoint_entry(server, "acme", key_env="MY_KEY")])
    ) as pilot:
        await pilot.press("a")
        await wait_for_text(pilot, "Send the key in MY_KEY")
        await pilot.press("escape")
    assert not server.requests


async def test_the_practice_recording_plays_offline():
    async with open_console(load_preset("practice"), (80, 24)) as pilot:
        await pilot.press("question_mark", "escape", "r", "G", "v")
        await wait_for_text(pilot, "is: none")
        verdicts = [d.verdict for d in pilot.app.screen.state.suspect_states.values()]
    assert [verdict.base for verdict in verdicts] == ["SmolLM2-135M", "distilgpt2", None]
    assert verdicts[2].outcome == "none"


async def test_the_practice_recording_says_which_explainer_to_believe():
    async with open_console() as pilot:
        await pilot.press("r", "G", "2", *["right"] * 4, "e", "b")
        await wait_for_text(pilot, "score ")
        await pilot.press("f")
        await wait_for_text(pilot, "no explainer clearly beats random order")


async def test_a_transcript_is_imported_scored_and_evaluated(server, tmp_path):
    rows = [("ash", "base", "ash"), ("elm", "base", "elm"), ("acme", "suspect", "elm")]
    lines = [f"{m},{r},q{n},{FakeModel(line)(f'q{n}')}" for m, r, line in rows for n in range(20)]
    (tmp_path / "log.csv").write_text("\n".join(["model,role,prompt,response", *lines]))
    (tmp_path / "truth.json").write_text('{"acme": "elm"}')

    async with open_console(
        load_preset("practice") | {"methods": ["inheritance", "bleu"]}
    ) as pilot:
        await submit_dialog(pilot, "o", tmp_path / "missing.csv")
        await wait_for_text(pilot, "Cannot read")
        await submit_dialog(pilot, "o", tmp_path / "log.csv")
        await wait_for_text(pilot, "elm ranks first")
        await pilot.press("t")
        await wait_for_text(pilot, "No true parent")
        await submit_dialog(pilot, "o", tmp_path / "truth.json")
        await wait_for_text(pilot, "1 of 1")
        await submit_dialog(pilot, "x", tmp_path / "pairs.csv")
        await wait_for_text(pilot, "Wrote")
    assert "bleu,acme,elm,elm,True,20" in (tmp_path / "pairs.csv").read_text()


async def test_every_method_is_explained_and_replay_keeps_it(server, tiny_encoder):
    server.models["acme"] = FakeModel("elm")
    methods = ["inheritance", "likelihood", "bleu", "ter", "vsm", "multiclass", "one-vs-all"]
    settings = build_fake_case(server, ["acme"], methods=methods, encoder=tiny_encoder, budget=20)
    async with open_console(settings) as pilot:
        await start_session(pilot, "e", "a")
        await wait_for_text(pilot, "Ready")
        await pilot.press("e")
        for method in methods:
            await wait_for_text(pilot, f"· {method} · elm")
            await wait_for_text(pilot, "score ")
            await pilot.press("right", "m")
            await wait_for_text(pilot, "with 1 masked")
            await pilot.press("p")
        await pilot.press(*"ppppp", "s", "c", "u")
        await wait_for_text(pilot, "ig and attention")
        await wait_for_text(pilot, "Ready")
        await wait_for_text(pilot, "for elm against ash")
        live = get_screen_text(pilot).splitlines()[:20]
        await pilot.press("escape", "r", "G", "e", *"ppppp", "s", "c", "u")
        await wait_for_text(pilot, "ig and attention")
        assert [line for line in get_screen_text(pilot).splitlines()[:20] if "“" not in line] == [
            line for line in live if "“" not in line
        ]
