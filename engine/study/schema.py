"""A study's grid, as a STUDY.toml gives it. docs/study.md explains each field."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from voirdire.engine.case import presets
from voirdire.engine.case.schema import (
    DEFAULT_MASKED_MODEL,
    PositiveFloat,
    PositiveInt,
    require_unique_names,
    resolve_model_path,
)
from voirdire.engine.core.errors import BadInput
from voirdire.engine.readers.files import Row, convert_settings, read_toml
from voirdire.engine.records import Record
lazy from voirdire.engine.study.data import read_examples

STUDY_PRESET_DIRECTORY = presets.PRESET_DIRECTORY / "studies"
STUDY_PRESET_NAMES = tuple(sorted(path.stem for path in STUDY_PRESET_DIRECTORY.glob("*.toml")))
SAMPLE_DATA_PATH = str(STUDY_PRESET_DIRECTORY / "sample.jsonl")
SAMPLE_NOTICE = (
    "The built-in sample is model-labelled and has no rationales. For plausibility, get Tweet "
    "Sentiment Extraction (train.csv, kaggle.com/c/tweet-sentiment-extraction) or e-SNLI "
    "(github.com/OanaMariaCamburu/e-SNLI)."
)
TrainingMethod = Literal["fine-tuned", "manual", "bitfit", "bff", "decoder"]
PromptUse = Literal["manual", "bff", "decoder"]
Sizes = Annotated[tuple[PositiveInt, ...], Meta(min_length=1, max_length=100)]
Seeds = Annotated[
    tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...], Meta(min_length=1, max_length=100)
]


class PromptConfig(Record, frozen=True, forbid_unknown_fields=True):
    """A template, the word for each label and, for a decoder, what comes before its examples."""

    template: str = field(name="template", default="")
    label_words: dict[str, str] = field(name="words", default_factory=dict)
    instruction: str = field(name="instruction", default="")


class Task(Record, frozen=True, forbid_unknown_fields=True):
    name: str = field(name="name", default="")
    data_path: str = field(name="data", default="")
    sizes: Sizes | None = field(name="sizes", default=None)
    models: tuple[str, ...] = field(name="models", default=())
    prompts: dict[PromptUse, PromptConfig] = field(name="prompts", default_factory=dict)


class StudyModelConfig(Record, frozen=True, forbid_unknown_fields=True, omit_defaults=False):
    kind: TrainingMethod = field(name="kind")
    model: Annotated[str, Meta(min_length=1)] = field(name="model", default=DEFAULT_MASKED_MODEL)
    name: str = field(name="name", default="")
    seeds: Seeds | None = field(name="seeds", default=None)
    learning_rate: PositiveFloat | None = field(name="learning_rate", default=None)
    shots: PositiveInt = field(name="shots", default=8)
    search: bool = field(name="search", default=True)
    t5: str = field(name="t5", default="google-t5/t5-small")
    beam_width: Annotated[int, Meta(ge=1, le=100)] = field(name="beam", default=6)
    candidate_count: Annotated[int, Meta(ge=1, le=100)] = field(name="candidates", default=3)
    search_example_count: PositiveInt = field(name="search_examples", default=32)

    @property
    def label(self) -> str:
        return self.name or f"{self.kind} {Path(self.model).name}"

    @property
    def uses_prompt_search(self) -> bool:
        return self.kind == "bff" and self.search


class Study(Record, frozen=True, forbid_unknown_fields=True, omit_defaults=False):
    title: str = field(name="title", default="")
    tasks: tuple[Task, ...] = field(name="tasks", default=())
    models: Annotated[tuple[StudyModelConfig, ...], Meta(min_length=1, max_length=100)] = field(
        name="models",
        default=(
            StudyModelConfig("fine-tuned"),
            StudyModelConfig("manual"),
            StudyModelConfig("bitfit"),
        ),
    )
    sizes: Sizes = field(name="sizes", default=(16,))
    seeds: Seeds = field(name="seeds", default=(0,))
    max_multi_seed_size: PositiveInt | None = field(name="seeds_up_to", default=None)
    explainers: Annotated[tuple[str, ...], Meta(min_length=1)] = field(
        name="explainers", default=("attention", "ig", "shapley")
    )
    test_example_count: Annotated[int, Meta(ge=1, le=10_000)] = field(
        name="test_examples", default=32
    )
    unit: Literal["word", "token"] = field(name="unit", default="word")
    passes_per_unit: Annotated[int, Meta(ge=2, le=1000)] = field(name="passes", default=6)
    epochs: PositiveInt = field(name="epochs", default=3)
    min_steps: PositiveInt = field(name="least_steps", default=30)
    device: str = field(name="device", default="auto")

    def list_training_sizes(self, task: Task, learner: StudyModelConfig) -> list[int]:
        sizes = [learner.shots] if learner.kind == "decoder" else task.sizes or self.sizes
        return sorted(set(sizes))


def load_study(path: Path | None = None, data: Sequence[str] = (), preset: str = "") -> Study:
    """Each of the `data` files goes to the task of its form, or else makes a task."""
    if preset and (path or preset not in STUDY_PRESET_NAMES):
        raise BadInput(
            f"Give a study file or a preset. The presets are: {', '.join(STUDY_PRESET_NAMES)}."
        )
    path = STUDY_PRESET_DIRECTORY / f"{preset}.toml" if preset else path
    study = _read_study_file(path) if path else Study(Path(data[0]).stem if data else "sample")
    if data:
        study = replace(study, tasks=tuple(_assign_data_file(file, study.tasks) for file in data))
    elif not study.tasks:
        study = replace(study, tasks=(Task("sample", SAMPLE_DATA_PATH),))
    if not all(task.data_path for task in study.tasks):
        raise BadInput("A task has no data. Name its file with --data, or as `data` in the study.")
    tasks = tuple(
        replace(task, name=task.name or Path(task.data_path).stem) for task in study.tasks
    )
    require_unique_names(task.name for task in tasks)
    require_unique_names(model.label for model in study.models)
    return replace(study, tasks=tasks)


def _read_study_file(path: Path) -> Study:
    settings: Row = {"title": path.stem} | read_toml(path)
    with suppress(LookupError, TypeError, AttributeError):  # validation says what is wrong
        for model in settings["models"]:
            model["kind"] = model["kind"].lower()
    study = convert_settings(settings, Study, str(path))
    folder = path.absolute().parent
    tasks = (
        replace(t, data_path=t.data_path and str(folder / Path(t.data_path).expanduser()))
        for t in study.tasks
    )
    models = (
        replace(m, model=resolve_model_path(m.model, folder), t5=resolve_model_path(m.t5, folder))
        for m in study.models
    )
    return replace(study, tasks=tuple(tasks), models=tuple(models))


def _assign_data_file(file: str, tasks: Sequence[Task]) -> Task:
    if len(tasks) > 1:
        form = read_examples(Path(file)).format_name
        tasks = [task for task in tasks if task.name.lower().replace("-", "") == form]
    return replace(tasks[0] if tasks else Task(), data_path=str(Path(file).absolute()))
