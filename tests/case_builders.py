"""Cases and models for tests."""

import json

from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.local.model_cache import ModelCache


class ListEventStore(list):
    """A journal that keeps its events in a list."""

    def append(self, *events):
        self.extend(events)

    def load_events(self):
        return list(self)


def open_model(model, report=lambda _: None, memory=None, **fields):
    return ModelFactory(memory or ModelCache("cpu"), Credentials(), report).open_model(
        ModelConfig(model, **fields)
    )


def build_endpoint_entry(server, name, dialect="vllm", **fields):
    return {"model": server.format_address(dialect, name), "name": name, "parameters": 1e8} | fields


def build_fake_case(server, suspects, bases=("ash", "elm"), dialect="vllm", **settings):
    """Settings for puppets behind `server`, with three fillers. Entries may be names or tables."""

    def build_entries(names, *arguments, **fields):
        return [
            build_endpoint_entry(server, n, *arguments, **fields) if isinstance(n, str) else n
            for n in names
        ]

    last = build_entries(bases)[-1]["name"]
    return {
        "suspects": build_entries(suspects, dialect),
        "bases": [{"parent": "none"} | entry for entry in build_entries(bases)],
        "fillers": build_entries(["fir", "yew", "bay"], sibling_of=last),
        "default_fillers": False,
        "methods": ["inheritance", "bleu"],
        "seed": 1,
    } | settings


def write_case(path, settings):
    def format_toml(value):
        if isinstance(value, dict):
            return (
                "{" + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + "}"
            )
        return (
            f"[{', '.join(map(format_toml, value))}]"
            if isinstance(value, list)
            else json.dumps(value)
        )

    path.write_text("".join(f"{key} = {format_toml(value)}\n" for key, value in settings.items()))
    return path
