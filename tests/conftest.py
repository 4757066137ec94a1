import json
import os
from contextlib import closing

import pytest
from case_builders import build_fake_case, write_case
from hypothesis import settings
from mock_server import MockServer

from voirdire.engine.models.remote import transport
from voirdire.tui.cli.commands import run_cli

# httpcore2 rejects a timeout above 2,000,000 seconds, which some environments set.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "120"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VOIRDIRE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("VOIRDIRE_DEBUG", raising=False)
    monkeypatch.setattr(transport, "INITIAL_BACKOFF_SECONDS", 0.005)
    return tmp_path / "home"


@pytest.fixture
def server():
    with closing(MockServer()) as mock:
        yield mock


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """The folders of three unrelated models."""
    import model_builders

    folder = tmp_path_factory.mktemp("tiny")
    return [
        model_builders.build_model(folder / name, seed=seed)
        for seed, name in enumerate(["ash", "elm", "oak"])
    ]


class CliResult:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def suspect(self):
        return self.json["suspects"][0]


@pytest.fixture
def cli(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        status = run_cli([str(argument) for argument in arguments])
        return CliResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture
def run_bleu_case(cli, server, tmp_path):
    """Run a short session on one fake suspect, by default with `bleu` alone."""

    def run_session(suspect="acme", *options, **settings):
        settings = build_fake_case(
            server, [suspect], **{"methods": ["bleu"], "budget": 14} | settings
        )
        return cli("run", write_case(tmp_path / "case.toml", settings), "--json", *options)

    return run_session


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    import model_builders

    return model_builders.build_model(
        tmp_path_factory.mktemp("encoder"), "bert", initializer_range=0.02
    )


@pytest.fixture(scope="session")
def study_models(tmp_path_factory):
    import study_builders

    return study_builders.build_models(tmp_path_factory.mktemp("study"))
