"""A case: the suspects, the lineup and the settings of one interrogation."""

import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from voirdire.engine.case.endpoint_url import parse_endpoint
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.registry import EVIDENCE_TYPES, METHODS
from voirdire.engine.readers.files import convert_settings, read_toml
from voirdire.engine.records import Decoding, Record

ROLES = ("suspects", "bases", "fillers")
DEFAULT_MASKED_MODEL = "distilbert/distilbert-base-uncased"
GGUF_SUFFIX = ".gguf"
Precision = Literal["auto", "float32", "bfloat16", "float16"]
PositiveInt = Annotated[int, Meta(ge=1, le=1_000_000)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e15)]


class ModelConfig(Record, frozen=True, forbid_unknown_fields=True):
    """One model in a case. docs/interrogating.md and docs/endpoints.md explain each field."""

    model: Annotated[str, Meta(min_length=1)] = field(name="model")
    name: str = field(name="name", default="")
    release_group: str = field(name="family", default="")
    sibling_of: str = field(name="sibling_of", default="")
    parent: str = field(name="parent", default="")
    parameter_count: PositiveFloat | None = field(name="parameters", default=None)
    key_env: str = field(name="key_env", default="")
    key_header: str = field(name="key_header", default="")
    rate_limit: PositiveFloat | None = field(name="rate", default=None)
    concurrency: Annotated[int, Meta(ge=1, le=256)] = field(name="concurrency", default=8)
    timeout: PositiveFloat = field(name="timeout", default=120.0)
    provider: str = field(name="provider", default="")
    request: dict[str, Any] | None = field(name="request", default=None)
    text_path: str = field(name="text_path", default="")
    chat_only: bool = field(name="chat_only", default=False)
    is_offline: bool = field(name="recorded", default=False)

    @property
    def label(self) -> str:
        return self.name or self.model


class Case(Record, frozen=True, forbid_unknown_fields=True, omit_defaults=False):
    """Stored whole with its session, so that a later change of default cannot alter one."""

    title: str = field(name="title", default="")
    suspects: tuple[ModelConfig, ...] = field(name="suspects", default=())
    bases: tuple[ModelConfig, ...] = field(name="bases", default=())
    references: tuple[ModelConfig, ...] = field(name="fillers", default=())
    use_default_references: bool = field(name="default_fillers", default=True)
    methods: tuple[str, ...] = field(
        name="methods", default=(*EVIDENCE_TYPES.built_in, *METHODS.built_in)
    )
    budget: PositiveInt = field(name="budget", default=90)
    max_tokens: Annotated[int, Meta(ge=1, le=32_768)] | None = field(
        name="max_tokens", default=None
    )
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = field(
        name="temperature", default=None
    )
    top_k: Annotated[int, Meta(ge=0)] = field(name="top_k", default=0)
    seed: Annotated[int, Meta(ge=0)] | None = field(name="seed", default=None)
    prompt_set_id: Annotated[int, Meta(ge=0)] = field(name="draw", default=0)
    probe_count: Annotated[int, Meta(ge=0, le=200)] = field(name="probes", default=3)
    query_files: tuple[str, ...] = field(name="queries", default=())
    query_sample_size: PositiveInt | None = field(name="sample", default=None)
    transcript: str = field(name="transcript", default="")
    encoder: str = field(name="encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    recipe: Literal["quick", "paper", "prompt"] = field(name="recipe", default="quick")
    device: str = field(name="device", default="auto")
    memory_gb: PositiveFloat | None = field(name="memory_gb", default=None)
    precision: Precision = field(name="precision", default="auto")
    max_logprobs: Annotated[int, Meta(ge=0, le=20)] = field(name="logprobs", default=20)

    def build_decoding(self, preferred: Decoding = Decoding()) -> Decoding:  # noqa: B008 (immutable)
        """What a suspect is asked for: the `preferred` decoding, but for what the user fixed."""
        return Decoding(
            self.max_tokens or preferred.max_tokens,
            preferred.temperature if self.temperature is None else self.temperature,
            self.top_k or preferred.top_k,
            logprobs=min(self.max_logprobs, preferred.logprobs),
        )

    @property
    def is_offline(self) -> bool:
        """Whether the suspects come from a transcript."""
        return any(entry.is_offline for entry in self.suspects)

    @property
    def entries(self) -> tuple[ModelConfig, ...]:
        return self.suspects + self.bases + self.references

    def get_entries(self, role: str) -> tuple[ModelConfig, ...]:
        """Return the entries under the case-file key `role`, which is one of ROLES."""
        return {"suspects": self.suspects, "bases": self.bases, "fillers": self.references}[role]

    def map_entries(
        self, transform: Callable[[ModelConfig], ModelConfig], roles: Sequence[str] = ROLES
    ) -> Case:
        """Return the case with `transform` applied to each entry under the keys in `roles`."""
        suspects, bases, references = (
            tuple(map(transform, self.get_entries(role)))
            if role in roles
            else self.get_entries(role)
            for role in ROLES
        )
        return msgspec.structs.replace(self, suspects=suspects, bases=bases, references=references)


def read_settings(path: Path) -> dict[str, Any]:
    """A case file's settings, with its paths made relative to the file."""
    settings = _normalize_settings(read_toml(path))
    case = convert_settings(settings, Case, str(path))
    folder = path.absolute().parent
    settings["queries"] = [_resolve_query_file(path, file) for file in case.query_files]
    if case.transcript:
        raise BadInput(f"{path} may not name a transcript: give it with --transcript.")
    if "encoder" in settings:
        settings["encoder"] = resolve_model_path(case.encoder, folder)
    for role in ROLES:
        settings[role] = [_resolve_entry_path(entry, folder) for entry in settings.get(role, [])]
    return {"title": path.stem} | settings


def merge_settings(*layers: dict[str, Any]) -> Case:
    """Combine settings, later layers winning. Fillers add up."""
    settings: dict[str, Any] = {}
    for layer in map(_normalize_settings, layers):
        settings |= layer | {"fillers": settings.get("fillers", []) + layer.get("fillers", [])}
    settings["queries"] = [str(Path(file).absolute()) for file in settings.get("queries", [])]
    if settings.get("recipe") == "prompt":
        settings.setdefault("encoder", DEFAULT_MASKED_MODEL)
    for role in ROLES:
        settings[role] = [
            _resolve_entry_path(entry, Path.cwd()) for entry in settings.get(role, [])
        ]
    return convert_settings(settings, Case, "the case")


def build_case(*layers: dict[str, Any]) -> Case:
    return finalize_case(merge_settings(*layers))


def finalize_case(case: Case) -> Case:
    """The case as it will run, or an error that says what it lacks. Bases can be offered later."""
    if not (case.bases or case.suspects):
        raise BadInput("The lineup is empty: name at least one base (--base on the command line).")
    if not case.methods or list_unknown_methods(case):
        known, given = (
            ", ".join([*EVIDENCE_TYPES, *METHODS]),
            ", ".join(list_unknown_methods(case)) or "none",
        )
        raise BadInput(f"The methods are {known}, but the case asks for {given}.")
    if case.query_sample_size and not case.query_files:
        raise BadInput("`sample` draws from query files: name them with --queries.")
    for entry in case.entries:
        if not entry.is_offline:
            parse_endpoint(entry.model)
    encoder = resolve_model_path(case.encoder, Path.cwd())
    return msgspec.structs.replace(
        case, methods=tuple(dict.fromkeys(case.methods)), encoder=encoder
    )


def assign_prompt_set(case: Case) -> Case:
    """Return `case` for a new session: with a random `draw`, unless `seed` is set."""
    if case.seed is not None:
        return case
    return msgspec.structs.replace(case, prompt_set_id=generate_prompt_set_id())


def generate_prompt_set_id() -> int:
    """Return a random `Case.prompt_set_id`. At 53 bits, any JSON parser reads it exactly."""
    return secrets.randbits(53)


def list_unknown_methods(case: Case) -> list[str]:
    return [name for name in case.methods if not is_evidence(name) and name not in METHODS]


def is_evidence(name: str) -> bool:
    """Whether it names a kind of evidence. Nothing added can take over a built-in method's name."""
    return name not in METHODS.built_in and name in EVIDENCE_TYPES


def require_distinct_labels(case: Case) -> None:
    for group in (case.suspects, case.bases + case.references):
        require_unique_names(entry.label for entry in group)


def require_unique_names(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise BadInput(f"{name} is listed twice. Drop one, or give each its own name.")


def resolve_model_path(model: str, folder: Path) -> str:
    """Give a local model its full path, so that a session resumes from anywhere."""
    local = (
        model and "://" not in model and is_local_model(path := folder / Path(model).expanduser())
    )
    return str(path) if local else model


def is_local_model(path: Path) -> bool:
    """Whether it is a model on this machine: a folder, or a GGUF file."""
    return path.is_dir() or (path.suffix.lower() == GGUF_SUFFIX and path.is_file())


def _resolve_query_file(case: Path, name: str) -> str:
    """A stranger's case must not send the operator's own files to a server as queries."""
    folder = case.resolve().parent
    file = (folder / name.replace("\0", "")).resolve()
    parts = file.relative_to(folder).parts if file.is_relative_to(folder) else ("..",)
    # Below a home folder lies everything.
    deep = len(parts) > 1 and Path.home().resolve().is_relative_to(folder)
    if deep or any(part.startswith((".", "~")) for part in parts):
        raise BadInput(
            f"{case} may only name files in its own folder that are not hidden, and {name} is not "
            f"one. To use it, take it out of the case file and give it with --queries."
        )
    return str(file)


def _normalize_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Allow one item for a list, a bare MODEL for an entry, and a Path for any text."""
    result: dict[str, Any] = _convert_paths_to_strings(settings)
    for key in (*ROLES, "queries", "methods"):
        if key in result and not isinstance(result[key], list | tuple):
            result[key] = [result[key]]
    for role in result.keys() & ROLES:
        result[role] = [e if isinstance(e, dict) else {"model": e} for e in result[role]]
    return result


def _convert_paths_to_strings(value: Any) -> Any:
    match value:
        case dict():
            return {key: _convert_paths_to_strings(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_convert_paths_to_strings, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _resolve_entry_path(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    model = entry["model"] if entry.get("recorded") else resolve_model_path(entry["model"], folder)
    return entry if model == entry["model"] else {"name": entry["model"]} | entry | {"model": model}
