"""The examples in docs/python.md, run as they are printed."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from study_builders import write_study

from voirdire.sessions import api

PAGE = (Path(__file__).parents[1] / "docs/python.md").read_text()
USAGE_EXAMPLE, PROJECT, EXTRAS = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


def test_the_functions_give_what_the_commands_print(cli, server, tmp_path, study_models):
    names = {"BASE": server.format_address(name="elm"), "SUSPECT": server.format_address()}
    exec(USAGE_EXAMPLE, names)
    result, session = names["result"], names["result"]["session"]
    assert result == api.resume(session) == cli("resume", session, "--json").json
    assert names["page"] == cli("export", session, "--format", "html").out
    assert api.sessions() == cli("sessions", "--json").json
    assert api.evaluate("practice") == cli("evaluate", "practice", "--json").json
    asked = "--model", study_models["decoder"], "--text", "one, two", "--json"
    assert api.explain(study_models["decoder"], "one, two") == cli("explain", *asked).json
    study = write_study(tmp_path, study_models, ["manual"], least_steps=1)
    assert api.study(study) == cli("study", study, "--json").json
    with pytest.raises(api.BadInput, match="budgt"):
        api.run(bases=["a"], budgt=3)


def test_another_package_adds_a_method_an_explainer_and_a_dialect(server, tmp_path, study_models):
    (tmp_path / "extras.py").write_text(EXTRAS)
    (installed := tmp_path / "voirdire_extras-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: voirdire-extras\nVersion: 1\n")
    lines = [
        f"[{group}]\n{name} = {target}\n"
        for group, points in tomllib.loads(PROJECT)["project"]["entry-points"].items()
        for name, target in points.items()
    ]
    (installed / "entry_points.txt").write_text("".join(lines))

    def run_command(*arguments):
        line = [Path(sys.executable).with_name("voirdire"), *arguments, "--json"]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return json.loads(subprocess.check_output(line, env=environment))

    server.models |= {"default": lambda p: f" short {p}", "near": lambda p: f" brief {p}"}
    bases = [f"--base={server.format_address(name=name)}" for name in ("far", "near")]
    result = run_command(
        "run", "--suspect", server.format_address("plain"), *bases, "--methods=length"
    )
    assert result["suspects"][0]["methods"]["length"]["pick"] == server.format_address(name="near")
    asked = "explain", "--model", study_models["decoder"], "--text", "a"
    (found,) = run_command(*asked, "--explainer=occlusion")["tokens"]
    (exact,) = api.explain(study_models["decoder"], "a")["tokens"]
    assert found["score"] == pytest.approx(exact["score"], abs=1e-5)
