"""The catalogue, and the lineup that it offers to a user who can name no base."""

import model_builders
import pytest
from pilot_helpers import get_screen_text, open_console, wait_for_text

from voirdire.engine.models.catalogue.entries import (
    get_user_catalogue_path,
    list_catalogue_entries,
    lookup_model,
)
from voirdire.sessions import api


@pytest.fixture
def added(cli, tiny_models):
    ash, elm, _ = tiny_models
    assert cli("catalogue", "--add", ash, "--parent=none", "--family=Trees").status == 0
    assert cli("catalogue", "--add", elm, "--parent", ash).status == 0
    return [ash, elm]


@pytest.fixture
def suspect(server):
    server.count_tokens = lambda prompt: len(model_builders.build_tokenizer()(prompt).input_ids)
    return server.format_address()


def test_it_is_listed_and_searched(cli):
    assert len(cli("catalogue", "--json").json) == len(list_catalogue_entries())
    header, *rows = cli("catalogue", "LLAMA", "3.1-8b").out.splitlines()
    assert "tokenizer" in header and all("(gated)" in row for row in rows) and len(rows) == 2


def test_an_added_model_has_its_family_its_parent_and_a_tokenizer(cli, added):
    first, second = cli("catalogue", "trees", "--json").json
    assert (first["id"], first["tokenizer"], first["parent"]) == (added[0], "Trees", None)
    assert (second["family"], second["parent"]) == ("Trees", added[0])
    assert not lookup_model("ash")


def test_a_model_is_not_added_twice_or_without_its_parent(cli, added, tiny_models):
    before = get_user_catalogue_path().read_text()
    assert "already" in cli("catalogue", "--add", added[0], "--parent=none").err
    assert "Give --parent" in cli("catalogue", "--add", tiny_models[2]).err
    assert get_user_catalogue_path().read_text() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[families]]\nname = 'New'\nmodels = [['a/b', 1]]", "architecture"),
        ("[[families]]\nname = 'GPT-2'\nmodels = [['a/b', 0]]", "GPT-2"),
        ("[[families]]\nname = 'GPT-2'\nmodels = 3", "must be a list"),
        ("family = 3", "unknown field"),
        ("[[families", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_users_file_is_named(cli, home, text, message):
    home.mkdir()
    get_user_catalogue_path().write_text(text)
    result = cli("catalogue")
    assert result.status == 2 and message in result.err and "catalogue.toml" in result.err


def test_parents_that_go_round_in_a_circle_end(home):
    home.mkdir()
    rows = "[['a/b', 1, 'a/c'], ['a/c', 1, 'a/b']]"
    get_user_catalogue_path().write_text(f"[[families]]\nname = 'GPT-2'\nmodels = {rows}")
    assert [known.id for known in lookup_model("a/b").iter_ancestors()] == ["a/c"]


def test_with_no_base_a_lineup_is_offered_and_runs_once_allowed(cli, server, added, suspect):
    options = "run", "--suspect", suspect, "--methods=tokenizer,bleu", "--budget=8", "--json"
    offered = cli(*options)
    assert (offered.status, offered.out, api.sessions()) == (2, "", [])
    assert all(part in offered.err for part in ("is Trees", f"{added[1]}: on this", "--yes"))
    server.requests.clear()
    found = cli(*options, "--yes").suspect
    assert (sorted(found["ranking"]), found["tokenizer"]) == (added, "Trees")
    assert found["queries"] == len(server.requests) == 8
    assert api.check(suspects=suspect, methods="bleu")["bases"] == added


def test_a_local_suspect_is_offered_one_too(added, tmp_path):
    found = api.run(
        suspects=model_builders.build_model(tmp_path / "acme", n_positions=1024),
        methods="bleu",
        budget=6,
        yes=True,
    )
    assert sorted(found["suspects"][0]["ranking"]) == added


def test_an_unknown_tokenizer_gets_no_lineup(cli, suspect, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = cli("run", "--suspect", suspect, "--yes")
    assert result.status == 2 and "none of the catalogue's" in result.err


async def test_the_console_offers_it(added, suspect):
    async with open_console({"suspects": [suspect], "methods": ["bleu"], "budget": 8}) as pilot:
        await wait_for_text(pilot, "No base is named")
        await pilot.press("m", "w", "t", "e", "a")
        await wait_for_text(pilot, "Choose the lineup")
        await pilot.press("shift+tab", "home", "space", "tab", "enter")
        await wait_for_text(pilot, "Ready")
        assert "8 of 8 queries" in get_screen_text(pilot)
        assert pilot.app.screen.state.bases == (added[1],)
