"""The shape of the project: the direction of imports, start-up, and what gets installed."""

import ast
import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

ROOT = Path(__file__).parents[1]
FORBIDDEN_IMPORTS = {
    "engine": ("voirdire.tui", "voirdire.sessions", "textual", "sqlite3", "sqlite_utils"),
    "sessions": ("voirdire.tui", "textual", "torch", "transformers"),
    "tui": ("sqlite3", "sqlite_utils", "torch", "transformers", "sklearn"),
}


def run_command(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("part", FORBIDDEN_IMPORTS)
def test_imports_run_one_way(part):
    for path in (ROOT / part).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not any(
                    (prefix + a.name).startswith(FORBIDDEN_IMPORTS[part]) for a in node.names
                )


def test_help_the_first_frame_and_replay_import_no_torch():
    script = """
import contextlib, sys, textual.app
from voirdire.tui.cli.commands import run_cli
with contextlib.suppress(SystemExit):
    run_cli(["--help"])
async def leave(pilot):
    await pilot.press("r", "escape", "enter")
    pilot.app.exit()
run = textual.app.App.run
textual.app.App.run = lambda app: run(app, headless=True, auto_pilot=leave)
print(run_cli([]), {"torch", "transformers", "sklearn"} & sys.modules.keys())
"""
    assert run_command(sys.executable, "-P", "-c", script).endswith("0 set()\n")


def test_a_run_with_no_local_model_imports_no_torch(server):
    script = f"""
import sys
from voirdire.sessions import api
suspect, base = "{server.format_address()}", "{server.format_address(name="b")}"
api.run(suspects=suspect, bases=base, methods="bleu", budget=5)
print("torch" in sys.modules)
"""
    assert run_command(sys.executable, "-P", "-c", script) == "False\n"


def test_every_folder_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent for part in FORBIDDEN_IMPORTS for path in (ROOT / part).rglob("*.py")}
    assert set(listed) == {".".join(("voirdire", *f.relative_to(ROOT).parts)) for f in folders}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(tmp_path, server, source):
    copy, environment = tmp_path / "copy", tmp_path / "environment"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = sys.executable, "-m", "pip"
    if source == "wheel":
        run_command(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.org"
        for command in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            run_command(*git, *command)
        target = f"git+{copy.as_uri()}"
    run_command(sys.executable, "-m", "venv", "--without-pip", environment)
    run_command(*pip, "--python", environment / "bin/python", "install", "--no-deps", target)
    (packages,) = environment.glob("lib/*/site-packages")
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"voirdire"}
    # A bare path lends the dependencies, and does not run the checkout's import hook.
    (packages / "borrowed.pth").write_text(str(Path(msgspec.__file__).parents[1]))
    shutil.rmtree(copy)
    models = "--suspect", server.format_address(), "--base", server.format_address(name="base")
    command = environment / "bin/voirdire"
    printed = run_command(
        command, "run", *models, "--methods=bleu", "--budget=5", "--json", cwd=tmp_path
    )
    assert json.loads(printed)["suspects"][0]["queries"] == 5
    assert json.loads(run_command(command, "export", "practice", cwd=tmp_path))["exchanges"]
