"""Coming back to sessions: the home screen, replay, comparison and the operator's habits."""

import random
import shutil
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from case_builders import build_fake_case, write_case
from fake_models import FakeModel
from pilot_helpers import (
    build_passive_case,
    get_screen_text,
    open_console,
    start_session,
    submit_dialog,
    wait_for_text,
    wait_until,
)
from textual.widgets import Checkbox, Input

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.presets import load_preset
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import ExplainerTrial
from voirdire.engine.study.grid import Cell, NamedStudy
from voirdire.engine.study.schema import Study
from voirdire.sessions.export.session_export import format_session_json
from voirdire.sessions.services import timeline
from voirdire.sessions.storage.session_file import load_snapshot
from voirdire.sessions.storage.study_store import StudyStore
from voirdire.tui.console.screens.home import HomeScreen
from voirdire.tui.console.screens.live import LiveScreen
from voirdire.tui.console.screens.study import StudyScreen
from voirdire.tui.console.widgets.key_bar import KeyBar


@pytest.fixture
def stored(cli, server, tmp_path):
    def run_session(title="audit"):
        case = write_case(
            tmp_path / "case.toml", build_passive_case(server, title=title, budget=12)
        )
        return cli("run", case, "--json").json["session"]

    return run_session


def count_queries(server, name):
    return sum(request.body["model"] == name for request in server.requests)


def test_every_step_of_a_replay_is_what_was_live(monkeypatch):
    monkeypatch.setattr(timeline, "CHECKPOINT_INTERVAL", 50)
    recording = load_snapshot("practice")
    steps = timeline.Timeline(recording)
    for step, stop in reversed(list(enumerate(steps.event_offsets))):
        live = CaseState(recording.case, recording.events[:stop])
        assert format_session_json("", steps.get_state(step)) == format_session_json("", live)


async def test_sessions_are_searched_renamed_annotated_and_deleted(cli, stored):
    kept, _ = stored("first"), stored("second")
    async with open_console() as pilot:
        await wait_for_text(pilot, "Sessions: 2")
        await pilot.press("slash", *"SECOND", "enter")
        await wait_for_text(pilot, "Sessions: 1")
        await pilot.press("delete", "enter")
        await wait_for_text(pilot, "Sessions: 1")  # enter alone cancels
        await pilot.press("delete", "tab", "enter")
        await wait_for_text(pilot, "Sessions: 0")
        await pilot.press("slash", "ctrl+u", "enter")
        await submit_dialog(pilot, "t", "[b]renamed")
        await submit_dialog(pilot, "e", "a note")
        await wait_for_text(pilot, "[b]renamed")
    (row,) = cli("sessions", "--json").json
    assert (row["session"], row["title"], row["note"]) == (kept, "[b]renamed", "a note")


async def test_a_case_is_built_picked_checked_saved_and_opened(cli, server, tmp_path):
    server.server_type, server.listed_models = "vllm", ["ash", "elm"]
    async with open_console() as pilot:
        await pilot.press("n")
        await wait_for_text(pilot, "lineup is empty")
        await pilot.press("ctrl+o", *"smollm2-360")
        await wait_for_text(pilot, "HuggingFaceTB/SmolLM2-360M-Instruct")
        pilot.app.screen.query_one(Input).value = server.url
        await pilot.pause()
        await pilot.press("enter")
        await wait_for_text(pilot, "auto:elm@")
        await pilot.press("down", "down", "enter")
        form = pilot.app.screen
        form.query_one("#suspects", Input).value = server.format_address()
        form.query_one("#budget", Input).value = "0"
        await wait_for_text(pilot, "budget")
        form.query_one("#budget", Input).value = "7"
        for box in form.query(Checkbox):
            box.value = str(box.label) == "bleu"
        await pilot.press("escape")
        await wait_for_text(pilot, "not saved")
        await pilot.press("enter")
        await pilot.click("#check")
        await wait_for_text(pilot, "Within reach: only a ranking")
        await submit_dialog(pilot, "ctrl+s", tmp_path / "case.toml")
        await wait_for_text(pilot, "Saved")
        await pilot.click("#open")
        await start_session(pilot, "a")
        await wait_for_text(pilot, "7 of 7")
    assert cli("run", tmp_path / "case.toml", "--json").suspect["ranking"] == [
        f"auto:elm@{server.url}"
    ]


async def test_an_edited_file_keeps_its_comments_and_tables_and_gains_no_permission(
    server, tmp_path
):
    (tmp_path / "notes.txt").write_text("the spare key")
    path = write_case(tmp_path / "case.toml", build_passive_case(server, queries="notes.txt"))
    path.write_text(f"# mine\n{path.read_text()}")
    async with open_console() as pilot:
        await submit_dialog(pilot, "c", path)
        pilot.app.screen.query_one("#bases", Input).value = "elm"
        await pilot.press("ctrl+s", "enter")
        await wait_for_text(pilot, "Saved")
        await pilot.click("#open")
        await pilot.press("a")
        await wait_for_text(pilot, "needs your permission")
    assert path.read_text().startswith("# mine")
    assert tomllib.loads(path.read_text())["bases"] == build_passive_case(server)["bases"][1:]
    assert not server.requests


async def test_suspects_are_sorted_in_one_table():
    async with open_console() as pilot:
        await pilot.press("r", "G", "w", "s", "s")
        await wait_for_text(pilot, "suspect ▲")
        assert (
            get_screen_text(pilot).index("cedar")
            < get_screen_text(pilot).index("birch")
            < get_screen_text(pilot).index("alder")
        )


async def test_only_a_pinned_attribution_is_in_the_report(cli, server, tmp_path):
    case = write_case(
        tmp_path / "case.toml", build_passive_case(server, methods=["likelihood"], budget=5)
    )
    session = cli("run", case, "--json").json["session"]
    assert "Pinned" not in cli("export", session, "--format=html").out
    async with open_console() as pilot:
        await wait_for_text(pilot, "Sessions: 1")
        await pilot.press("tab", "enter", "G", "e", "P")
        await wait_for_text(pilot, "pinned to the report")
    assert "Pinned" in cli("export", session, "--format=html").out


async def test_a_fork_goes_on_from_its_step_and_rescoring_asks_nothing(cli, server, stored):
    first = stored()
    server.requests.clear()
    async with open_console() as pilot:
        await wait_for_text(pilot, "Sessions: 1")
        await pilot.press("tab", "enter", "space")
        await submit_dialog(pilot, "j", 5)
        await pilot.press("f")
        await wait_for_text(pilot, "5 of 12")
        await start_session(pilot, "a")
        await wait_for_text(pilot, "12 of 12")
        await wait_for_text(pilot, "Ready")
        await pilot.press("r", "R")
        pilot.app.screen.query_one(
            "#bases", Input
        ).value = f"elm, {server.format_address(name='oak')}"
        pilot.app.screen.query_one("#methods", Input).value = "vsm"
        await pilot.click("Button")
        await start_session(pilot)
        await wait_for_text(pilot, "ranks first")
        await pilot.press("h")
        await wait_for_text(pilot, "Sessions: 3")
    assert count_queries(server, "acme") == 7
    rescored = cli("export", cli("sessions", "--json").json[0]["session"]).suspect
    assert (list(rescored["methods"]), len(rescored["ranking"])) == (["vsm"], 2)
    assert cli("export", first).suspect["queries"] == 12


async def test_two_sessions_show_whether_the_model_changed(cli, server, stored):
    first, same = stored(), stored()
    server.models["acme"] = FakeModel("another")
    changed = stored()
    assert "No change shows" in cli("compare", first, same).out
    assert "9 of 9 shared queries" in cli("compare", first, changed).out
    async with open_console() as pilot:
        await wait_for_text(pilot, "Sessions: 3")
        await pilot.press("tab", "d", "down", "d")
        await wait_for_text(pilot, "has changed")


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
async def test_methods_are_compared_and_a_disagreement_is_opened(size):
    async with open_console(size=size) as pilot:
        await pilot.press("r", "G", "m")
        await wait_for_text(pilot, "7 one-vs-all")
        await pilot.press("3", "5")
        await wait_for_text(pilot, "Where bleu and vsm differ")
        assert "1 inheritance" not in get_screen_text(pilot)
        await pilot.press("enter")
        assert pilot.app.focused.selected_exchange.query.kind == "bank"
        await pilot.press("w", "enter", "g", "V")
        await wait_for_text(pilot, "MATCH SmolLM2-135M")
        await pilot.press("comma")
        await wait_for_text(pilot, "interrogating")
        await submit_dialog(pilot, "slash", "BANK")
        await pilot.press("y", "z")
        prompt = pilot.app.focused.selected_exchange.query.prompt
        assert pilot.app.clipboard.startswith(escape_control_characters(prompt, keep_newlines=True))
        assert "1 Suspects" not in get_screen_text(pilot)


async def test_a_verdict_is_confirmed_on_other_prompts_despite_a_seed(cli, server, tmp_path):
    def list_secret_prompts():
        exchanges = cli("export", "latest").json["exchanges"]
        return {exchange["prompt"] for exchange in exchanges if exchange["kind"] == "inheritance"}

    settings = build_fake_case(server, ["elm"], ["elm"], seed=1, budget=10)
    cli("run", write_case(tmp_path / "case.toml", settings))
    first_prompts = list_secret_prompts()
    async with open_console() as pilot:
        await wait_for_text(pilot, "Sessions: 1")
        await start_session(pilot, "tab", "enter", "G", "F", "enter")
        await wait_for_text(pilot, "Ready")
    assert len(list_secret_prompts()) == len(first_prompts) > 0
    assert list_secret_prompts().isdisjoint(first_prompts)


async def test_discarding_a_new_case_returns_to_the_home_screen():
    async with open_console() as pilot:
        await pilot.press("n", "x", "escape")
        await wait_for_text(pilot, "not saved")
        await pilot.press("tab", "enter")
        await wait_until(pilot, lambda: isinstance(pilot.app.screen, HomeScreen))
        assert pilot.app.fatal_error is None


async def test_a_saved_case_is_left_without_a_question(tmp_path):
    async with open_console() as pilot:
        await pilot.press("n", *"gpt2")
        await submit_dialog(pilot, "ctrl+s", tmp_path / "case.toml")
        await wait_for_text(pilot, "Saved")
        await pilot.press("escape")
        assert isinstance(pilot.app.screen, HomeScreen)


async def test_the_history_the_palette_remapped_keys_and_the_theme(server, home):
    home.mkdir()
    (home / "keys.toml").write_text('type = "k"')
    async with open_console(build_passive_case(server)) as pilot:
        await start_session(pilot, "k", *"hello", "enter")
        await pilot.press("up")
        assert pilot.app.focused.value == "hello"
        await pilot.press("escape", "ctrl+p", *"heat map")
        await wait_for_text(pilot, "in keys.toml: heat_map")
        await pilot.press("enter")
        await wait_for_text(pilot, "Every suspect by")
        pilot.app.theme = "textual-light"
        await pilot.pause()
    async with open_console() as pilot:
        assert pilot.app.theme == "textual-light"


def save_study():
    picks = dict.fromkeys(("ig", "random"), (0,) * 11)
    trial = ExplainerTrial("[/b] a", 0, ((0, 4), (5, 6)), (True, False), {"ig": (0.5, -1)}, picks)
    cell = Cell("[task]", "[model]", "manual", 8, 0, ("a", "b"), trials=(trial,))
    with closing(StudyStore()) as studies:
        studies.save_cell(NamedStudy("kept", Study()), 0, "", cell)


KEYS = [
    *"abcdefghijmnoprstuvwxyzFGMRVX0123457",
    *("enter", "escape", "tab", "up", "down", "left", "right", "end", "space", "comma"),
    *("full_stop", "slash", "question_mark", "plus", "delete", "ctrl+t", "ctrl+p"),
]


@pytest.mark.parametrize(
    "route",
    [
        *("", "n", "r", "r G", "r G m", "r G w", "r G e", "r G t", "enter", "enter n"),
        *("s", "s enter", "r G 2 right right right right e f"),
    ],
)
async def test_random_keys_and_resizes_crash_nothing(stored, monkeypatch, tmp_path, route):
    monkeypatch.setattr(LiveScreen, "_send_command", lambda *_: None)  # no model is wanted here
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(StudyScreen, "_open_study", lambda *_: None)
    stored()
    save_study()
    chance = random.Random(route)
    async with open_console(size=(80, 24)) as pilot:
        await pilot.press(*route.split())
        for _ in range(40):
            key = chance.choice(KEYS)
            # Posted with no pause, as a held key arrives.
            for _ in range(chance.choice([1, 1, 2])):
                pilot.app.simulate_key(key)
            if chance.random() < 0.1:
                await pilot.resize_terminal(chance.randint(20, 160), chance.randint(6, 48))
            await pilot.pause(0)
        await pilot.pause()
        assert pilot.app._exception is None


async def test_the_practice_case_opens_from_home():
    async with open_console() as pilot:
        await pilot.press("enter")
        await wait_for_text(pilot, load_preset("practice")["suspects"][0]["name"])
        assert "interrogate them all" in get_screen_text(pilot)


async def test_the_key_bar_follows_the_focus_and_frees_its_old_keys():
    async with open_console(load_preset("practice")) as pilot:
        for _ in range(6):
            await pilot.press("i")
            await wait_for_text(pilot, "history")
            await pilot.press("escape")
            await wait_for_text(pilot, "a auto")
        bar = pilot.app.screen.query_one(KeyBar)
        assert len(getattr(bar, "__watchers")["compact"]) <= 3 * len(bar.children)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
async def test_a_released_session_replays(home, release):
    home.mkdir()
    shutil.copy(Path(__file__).parents[2] / f"sessions/released-{release}.db", home / "sessions.db")
    async with open_console() as pilot:
        await wait_for_text(pilot, "Sessions: 1")
        await pilot.press("tab", "enter", "G", "up")
        await wait_for_text(pilot, "MATCH distilgpt2")
        assert "like distilgpt2" in get_screen_text(pilot)
        await pilot.press("e")
        await wait_for_text(pilot, "· tells · distilgpt2")


async def test_an_imported_session_is_marked(cli, tmp_path):
    (path := tmp_path / "theirs.session").write_text(
        cli("export", "practice", "--format=session").out
    )
    async with open_console() as pilot:
        await submit_dialog(pilot, "o", path)
        await wait_for_text(pilot, "IMPORTED")
