"""Merge a PEFT adapter into its base model exactly, or refuse it."""

import json
import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

lazy import peft
lazy import safetensors.torch
lazy import torch
lazy from peft.tuners.tuners_utils import BaseTunerLayer
lazy from transformers.modeling_utils import load_state_dict

from voirdire.engine.models.local.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES
from voirdire.engine.models.local.errors import CheckpointError
from voirdire.engine.models.local.weight_keys import remove_wrappers

KEY_PREFIX = "base_model.model."
# Each `task_type` that implies a head, and the suffix of the transformers classes that have it.
TASK_ARCHITECTURES = {
    "CAUSAL_LM": "CausalLM",
    "SEQ_CLS": "SequenceClassification",
    "SEQ_2_SEQ_LM": "Seq2SeqLM",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
CLASSIFIER_WEIGHT = re.compile(r"(score|classifier|logits_proj|\w+\.out_proj)\.weight")
# Where a whole embedding matrix is stored, by the type of layer that peft wraps it in.
MATRIX_SUFFIXES = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")


class Adapter:
    """The adapter in `directory`. Only `architecture` and `validate` work without its weights."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._settings = json.loads((directory / ADAPTER_CONFIG).read_bytes())

    @property
    def architecture(self) -> str:
        """The name, or its suffix, of the class that was adapted; empty if it is not recorded."""
        adapted_class = (self._settings.get("auto_mapping") or {}).get("base_model_class", "")
        return TASK_ARCHITECTURES.get(self._settings.get("task_type"), str(adapted_class))

    @property
    def keys(self) -> set[str]:
        """The keys that it stores, named as in the base model."""
        return {key.removeprefix(KEY_PREFIX) for key in self._tensors}

    def validate(self) -> None:
        config = peft.PeftConfig.from_pretrained(str(self.directory))
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise CheckpointError(
                f"an adapter of type {self._settings['peft_type']} cannot be merged into weights."
            )

    def configure_labels(self, config: Any) -> None:
        """Give the base's `config` the labels of the adapter's classification head, if any."""
        for key, tensor in self._tensors.items():
            if CLASSIFIER_WEIGHT.fullmatch(key.removeprefix(KEY_PREFIX)):
                config.num_labels = len(tensor)
        if (path := self.directory / "config.json").exists():
            saved_config = json.loads(path.read_bytes())
            if len(labels := saved_config.get("id2label", {})) == config.num_labels:
                config.id2label = {int(index): label for index, label in labels.items()}
                config.problem_type = saved_config.get("problem_type")

    def merge_into(self, network: Any, token_count: int) -> Any:
        """Return the merged network. `token_count` is the size of the adapter's tokenizer."""
        if any(parameter.is_meta for parameter in network.parameters()):
            raise MemoryError("its adapter can only be merged into a base that fits in memory.")
        is_resized = self._resize_embeddings(network, token_count)
        # peft reads only directories, and cannot rename keys.
        with TemporaryDirectory() as directory:
            safetensors.torch.save_file(self._tensors, Path(directory) / ADAPTER_WEIGHT_FILES[0])
            del self._tensors
            adapted = peft.PeftModel.from_pretrained(
                network,
                directory,
                config=peft.PeftConfig.from_pretrained(str(self.directory)),
                torch_device="cpu",
                strict_adapter_check="error",
            )
        _copy_shared_weights(network)
        merged = adapted.merge_and_unload()
        if is_resized and any(layer.weight.isnan().any() for layer in _list_embeddings(merged)):
            raise CheckpointError(
                "its adapter adds tokens without storing their embeddings. Save it with "
                "`save_embedding_layers=True`."
            )
        return merged

    @cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        paths = (self.directory / name for name in ADAPTER_WEIGHT_FILES)
        if not (path := next(filter(Path.exists, paths), None)):
            raise CheckpointError(f"it has an {ADAPTER_CONFIG} but no {ADAPTER_WEIGHT_FILES[0]}.")
        # Copies, since safetensors cannot save tensors that share storage.
        tensors = {
            remove_wrappers(key): tensor.clone(memory_format=torch.contiguous_format)
            for key, tensor in load_state_dict(str(path)).items()
        }
        _remove_aliases(tensors)
        return tensors

    def _resize_embeddings(self, network: Any, token_count: int) -> bool:
        """Resize to the adapter's vocabulary. New rows are NaN until the adapter supplies them."""
        layers = _list_embeddings(network)
        names = [name for name, module in network.named_modules() if module in layers]
        keys = [f"{KEY_PREFIX}{name}.{suffix}" for name in names for suffix in MATRIX_SUFFIXES]
        stored_counts = [len(self._tensors[key]) for key in keys if key in self._tensors]
        old_count = len(layers[0].weight)
        # Trainable tokens are stored as single rows, which do not show the size of the matrix.
        has_trainable_tokens = any("trainable_tokens" in key for key in self._tensors)
        default_count = max(old_count, token_count) if has_trainable_tokens else old_count
        if (new_count := max(stored_counts, default=default_count)) == old_count:
            return False
        network.resize_token_embeddings(new_count, mean_resizing=False)
        for layer in _list_embeddings(network):
            layer.weight.data[old_count:] = torch.nan
        return True


def _remove_aliases(tensors: dict[str, torch.Tensor]) -> None:
    """When peft saves embedding layers, it repeats tensors under keys that it cannot load."""
    token_rows = [key for key in tensors if key.endswith("token_adapter.trainable_tokens_delta")]
    input_rows = next((key for key in token_rows if "lm_head" not in key), "")
    for key in list(tensors):
        if key in token_rows:
            original = input_rows or key
        else:
            original = re.sub(r"\.modules_to_save(\.default)?\.", ".", key)
        if original != key and torch.equal(
            tensors.setdefault(original, tensors[key]), tensors[key]
        ):
            del tensors[key]


def _list_embeddings(network: Any) -> list[Any]:
    """The input embeddings, then the output embeddings if the network has them."""
    layers = network.get_input_embeddings(), network.get_output_embeddings()
    return [layer for layer in layers if layer is not None]


def _copy_shared_weights(network: Any) -> None:
    """Merging into a tied embedding or a replicated layer would change every layer sharing it."""
    use_counts = Counter(
        id(weight) for _, weight in network.named_parameters(remove_duplicate=False)
    )
    for module in network.modules():
        if isinstance(module, BaseTunerLayer):
            layer: Any = module.get_base_layer()
            if use_counts[id(getattr(layer, "weight", None))] > 1:
                layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
