"""The names that scripts and keys.toml use: commands, `--json` keys, CSV columns and binding ids.

Add lines to the .txt files for new names. A changed or removed line breaks users' scripts.
"""

import importlib
import pkgutil
from pathlib import Path

import pytest
import study_builders
from case_builders import build_fake_case, write_case
from fake_models import FakeModel
from textual.binding import Binding

from voirdire.tui import console
from voirdire.tui.cli import arguments, commands

CSV_HEADERS = {
    "export": "model,role,prompt,response,number,kind",
    "evaluate": "method,suspect,parent,pick,correct,queries",
    "study": "task,model,size,explainer,seeds,examples,f1,plausibility,plausibility_low,"
    "plausibility_high,faithfulness,faithfulness_low,faithfulness_high,beats_chance",
}


def read_expected_lines(filename):
    return Path(__file__).with_name(filename).read_text().splitlines()


def get_subparsers():
    (action,) = arguments.build_parser()._subparsers._group_actions
    return action.choices


def list_key_paths(value, path):
    """Return the path of each key in the JSON `value`. The items of a list share one path."""
    if isinstance(value, list):
        return {*list_key_paths(item, f"{path}[]") for item in value}
    if not isinstance(value, dict):
        return set()
    return {
        *(f"{path}.{key}", *list_key_paths(item, f"{path}.{key}")) for key, item in value.items()
    }


def list_binding_ids():
    """Return the id and default keys of each binding that keys.toml can remap."""
    modules = pkgutil.walk_packages(console.__path__, f"{console.__name__}.")
    classes = {
        value
        for module in modules
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, type) and value.__module__ == module.name
    }
    bindings = (*vars(cls).get("BINDINGS", ()) for cls in classes)
    return sorted(f"{b.id} {b.key}" for b in bindings if isinstance(b, Binding) and b.id)


@pytest.fixture
def command_lines(cli, server, tmp_path, tiny_models, tiny_encoder, study_models):
    """The arguments of each command that prints JSON, with the sessions stored for them."""
    settings = build_fake_case(server, ["acme"], methods=["inheritance", "bleu"])
    settings["suspects"][0]["parent"] = "elm"
    case = write_case(tmp_path / "case.toml", settings)
    settings |= {"methods": ["multiclass"], "encoder": tiny_encoder, "budget": 8}
    classifier_case = write_case(tmp_path / "classifier.toml", settings)
    server.models["acme"] = FakeModel("ash")
    classifier_session = cli("run", classifier_case, "--json").json["session"]
    earlier = cli("run", case, "--json").json["session"]
    server.models["acme"] = FakeModel("elm")
    session = cli("run", case, "--json").json["session"]
    options = {"kinds": ["manual"], "explainers": ["attention"], "least_steps": 1, "epochs": 1}
    return {
        "run": [case],
        "check": [case],
        "resume": [session],
        "export": [session],
        "evaluate": [session],
        "verify": [session],
        "compare": [earlier, session],
        "sessions": [],
        "catalogue": ["gpt2"],
        "crossvalidate": [classifier_case, "--folds=2"],
        "faithfulness": [classifier_session],
        "explain": ["--model", tiny_models[0], "--text=one two"],
        "study": [study_builders.write_study(tmp_path, study_models, **options)],
    }


def test_every_command_has_a_handler():
    assert commands.COMMAND_HANDLERS.keys() == get_subparsers().keys()


def test_no_json_key_or_csv_column_has_changed(cli, command_lines):
    json_commands = {
        name for name, sub in get_subparsers().items() if "--json" in sub.format_help()
    }
    assert command_lines.keys() == {*json_commands, "export"}
    key_paths = set()
    for name, options in command_lines.items():
        output = cli(name, *options, "--format=json" if name == "export" else "--json")
        key_paths |= list_key_paths(output.json, name)
    assert sorted(key_paths) == read_expected_lines("json_keys.txt")
    for name, header in CSV_HEADERS.items():
        output = cli(name, *command_lines[name], "--csv" if name == "evaluate" else "--format=csv")
        assert output.out.splitlines()[0] == header


def test_no_binding_id_has_changed():
    assert list_binding_ids() == read_expected_lines("binding_ids.txt")
