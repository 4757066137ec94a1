"""The prompts of a task: the user's, else the paper's for its two data sets, else plain ones."""

from msgspec.structs import asdict, replace

from voirdire.engine.classifiers.inputs import MASK_PLACEHOLDER, split_template
from voirdire.engine.core.errors import BadInput
from voirdire.engine.readers.files import convert_settings, read_toml
from voirdire.engine.study.data import Dataset, Example, normalize_label
from voirdire.engine.study.schema import (
    STUDY_PRESET_DIRECTORY,
    PromptConfig,
    PromptUse,
    StudyModelConfig,
    Task,
)


def resolve_prompt_config(task: Task, data: Dataset, learner: StudyModelConfig) -> PromptConfig:
    """It has no words if none are known for the task's labels."""
    if learner.kind == "fine-tuned":
        return PromptConfig()
    published = learner.kind == "bff" and not learner.search
    use: PromptUse = "decoder" if learner.kind == "decoder" else "bff" if published else "manual"
    texts, own = len(data.examples[0].texts), task.prompts.get(use, PromptConfig())
    shipped = read_toml(STUDY_PRESET_DIRECTORY / "prompts" / "paper.toml")[
        "tse" if texts == 1 else "esnli"
    ]
    found = convert_settings(shipped[use], PromptConfig, "the paper's prompts")
    if found.label_words.keys() != set(data.labels):
        if published and not own.template:
            raise BadInput(f"{learner.label} does not search, so {task.name} needs a bff prompt.")
        choices = ", ".join(data.labels)
        instruction = f"Label each input as one of: {choices}.\nHere are some examples: "
        found = PromptConfig(found.template, {}, found.instruction and instruction)
    found = replace(found, **{field: value for field, value in asdict(own).items() if value})
    words = {normalize_label(label): word for label, word in found.label_words.items()}
    if words and (words.keys() != set(data.labels) or len(set(words.values())) < len(words)):
        raise BadInput(f"{task.name} needs a different word for each of: {', '.join(data.labels)}.")
    if use != "decoder" and MASK_PLACEHOLDER not in found.template:
        raise BadInput(f"The template of {task.name} needs {MASK_PLACEHOLDER}.")
    split_template(found.template, texts)
    return replace(found, label_words=words)


def build_few_shot_prefix(prompt: PromptConfig, shots: list[Example]) -> str:
    """Figure 4 of the paper, up to the example that is to be labelled."""
    lines = []
    for texts, label, _ in shots:
        *before, after = split_template(prompt.template, len(texts))
        filled = "".join(map(str.__add__, before, texts, strict=False))
        lines.append(f"{filled}{after} {prompt.label_words.get(label, label)}\n")
    return prompt.instruction + "".join(lines)
