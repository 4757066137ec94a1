"""The kinds of evidence, methods, explainers and dialects: ours, and other packages' too."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
lazy from importlib.metadata import entry_points

from voirdire.engine.core.errors import BadInput, describe_error


class Registry(Mapping[str, str]):
    """Maps a name to "module:attribute". Nothing is imported until it is loaded."""

    def __init__(self, kind: str, built_in: dict[str, str]) -> None:
        self.built_in, self._group = built_in, kind

    def __getitem__(self, name: str) -> str:
        return self.built_in.get(name) or self._plugin_entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.built_in | self._plugin_entries)

    def __len__(self) -> int:
        return len(self.built_in | self._plugin_entries)

    def require_name(self, name: str) -> None:
        if name not in self:
            raise BadInput(f"{name} is not among the {self._group}: {', '.join(self)}.")

    def load(self, name: str) -> Any:
        self.require_name(name)
        try:
            return pkgutil.resolve_name(self[name])
        except Exception as error:
            raise BadInput(
                f"Cannot load {name} from {self[name]}: {describe_error(error)}"
            ) from error

    @cached_property
    def _plugin_entries(self) -> dict[str, str]:
        return {point.name: point.value for point in entry_points(group=f"voirdire.{self._group}")}


_DIALECTS_PACKAGE = "voirdire.engine.models.dialects"

EVIDENCE_TYPES = Registry(
    "evidence",
    {
        "inheritance": "voirdire.engine.evidence.inheritance.evidence:Inheritance",
        "phrasing": "voirdire.engine.evidence.phrasing.evidence:Phrasing",
        "tokenizer": "voirdire.engine.evidence.tokenizer.evidence:TokenizerEvidence",
    },
)
METHODS = Registry(
    "methods",
    {
        "likelihood": "voirdire.engine.methods.likelihood:Likelihood",
        "bleu": "voirdire.engine.methods.bleu:Bleu",
        "ter": "voirdire.engine.methods.ter:Ter",
        "vsm": "voirdire.engine.methods.tfidf:TfidfCosine",
        "multiclass": "voirdire.engine.methods.multiclass:Multiclass",
        "one-vs-all": "voirdire.engine.methods.one_vs_all:OneVsAll",
    },
)
EXPLAINERS = Registry(
    "explainers",
    {
        "shapley": "voirdire.engine.explain.shapley:estimate_shapley",
        "ig": "voirdire.engine.explain.integrated_gradients:compute_integrated_gradients",
        "attention": "voirdire.engine.explain.attention:compute_attention_scores",
        "captum-shapley": "voirdire.engine.explain.captum_shapley:estimate_captum_shapley",
    },
)
DIALECTS = Registry(
    "dialects",
    {
        "mlmac": f"{_DIALECTS_PACKAGE}.mlmac:Mlmac",
        "hf": f"{_DIALECTS_PACKAGE}.hf:Hf",
        "anthropic": f"{_DIALECTS_PACKAGE}.anthropic:Anthropic",
        "gemini": f"{_DIALECTS_PACKAGE}.gemini:Gemini",
        # Each of these has a profile in profiles.toml.
        **dict.fromkeys(("vllm", "sglang"), f"{_DIALECTS_PACKAGE}.openai:EchoScoring"),
        **dict.fromkeys(
            (
                *("openai", "openai-chat", "vllm-chat", "sglang-chat", "llamacpp", "llamacpp-chat"),
                *("deepseek", "deepseek-chat", "together", "together-chat", "fireworks"),
                *("fireworks-chat", "tgi-chat", "openrouter", "azure", "mistral", "gemini-openai"),
            ),
            f"{_DIALECTS_PACKAGE}.openai:OpenAi",
        ),
        "ollama": f"{_DIALECTS_PACKAGE}.ollama:Ollama",
        "ollama-chat": f"{_DIALECTS_PACKAGE}.ollama:OllamaChat",
        "tgi": f"{_DIALECTS_PACKAGE}.tgi:Tgi",
        "custom": f"{_DIALECTS_PACKAGE}.custom:Custom",
    },
)
