"""Compare the keys in a checkpoint with those of the network that it is loaded into."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from voirdire.engine.models.local.errors import CheckpointError
from voirdire.engine.models.local.quantization import QUANTIZATION_HINT

# Inserted by torch.compile, FSDP, activation checkpointing, DDP, DeepSpeed and Lightning.
WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|module)\."
)
# Constants that older releases saved, and scales of activations, which are not quantized here.
UNUSED_BUFFER = re.compile(
    r"(^|\.)((attn|attention)\.(bias|masked_bias|causal_mask)|inv_freq|(cos|sin)_cached"
    r"|position_ids|token_type_ids|embed_positions\.(_float_tensor|weights)|version|_extra_state"
    r"|(k|v|kv|input|activation)_scale)$"
)
# Modules that never run on text alone, whether or not the network has them.
NON_TEXT_MODULE = re.compile(
    r"(^|\.)(visual|vision_\w+|audio_\w+|embed_(vision|audio)|(multi_modal|mm)_projector"
    r"|image_newline)(\.|$)"
)
# Heads for pretraining, reinforcement learning and speculative decoding.
AUXILIARY_HEAD = re.compile(
    r"(?<![^.])(pooler|cls|seq_relationship|lm_head|lm_loss|embed_out|(\w+_)?predictions"
    r"|sop_classifier|vocab_(transform|layer_norm|projector)|multiple_choice_head"
    r"|sequence_summary|v_head|value_head|mtp\w*|medusa_head)(?=\.)"
)
QUANTIZATION_TENSOR = re.compile(r"(scale|zero|qweight|g_idx|absmax|weight_packed|SCB)\w*$")


def remove_wrappers(key: str) -> str:
    return WRAPPER.sub("", key)


def build_key_mapping(stored_keys: Iterable[str], network_keys: Collection[str]) -> dict[str, str]:
    """The `key_mapping` for `from_pretrained` that removes training wrappers from `stored_keys`."""
    return {
        f"^{re.escape(key)}$": remove_wrappers(key)
        for key in stored_keys
        if WRAPPER.search(key) and key not in network_keys
    }


def validate_keys(
    network: Any,
    loading_info: Mapping[str, Any],
    require_head: bool,
    adapter_keys: Collection[str] = (),
) -> None:
    """Raise CheckpointError unless `network` computes what its checkpoint stores.

    `loading_info` comes from `from_pretrained`. Without `require_head`, the head may be newly
    initialized and the checkpoint's own is ignored. An adapter will overwrite `adapter_keys`.
    """

    def is_required(key: str) -> bool:
        is_used = not NON_TEXT_MODULE.search(key) and (require_head or _is_in_body(network, key))
        return is_used and key not in adapter_keys

    is_head_replaced = not require_head or any(not _is_in_body(network, k) for k in adapter_keys)
    unexpected = sorted(
        key
        for key in loading_info["unexpected_keys"]
        if not _is_harmless(network, key) and (_is_in_body(network, key) or not is_head_replaced)
    )
    if scales := list(filter(QUANTIZATION_TENSOR.search, unexpected)):
        raise CheckpointError(
            f"its quantization would not be applied ({_format_keys(scales)}). {QUANTIZATION_HINT}"
        )
    for key, stored_shape, expected_shape in sorted(loading_info["mismatched_keys"]):
        if is_required(key):
            raise CheckpointError(
                f"{key} has shape {tuple(stored_shape)} in its files, "
                f"but its configuration requires {tuple(expected_shape)}."
            )
    problems = []
    if missing := sorted(filter(is_required, loading_info["missing_keys"])):
        part = "weights" if any(_is_in_body(network, key) for key in missing) else "the head"
        problems.append(f"its files lack {part} ({_format_keys(missing)}), which would be random")
    if unexpected:
        problems.append(
            f"its files have weights that {type(network).__name__} would ignore "
            f"({_format_keys(unexpected)})"
        )
    if problems:
        raise CheckpointError(f"{', and '.join(problems)}.")


def _is_in_body(network: Any, key: str) -> bool:
    """Whether `key`, with or without the base model's prefix, precedes the head and the pooler."""
    if "pooler" in key.split("."):
        return False
    root = key.partition(".")[0]
    return root == network.base_model_prefix or root in dict(network.base_model.named_children())


def _is_harmless(network: Any, key: str) -> bool:
    """Whether the checkpoint's model gives the same output on text without the tensor `key`."""
    if UNUSED_BUFFER.search(key) or NON_TEXT_MODULE.search(key):
        return True
    if heads := {key[: match.end()] for match in AUXILIARY_HEAD.finditer(key)}:
        return bool(heads - dict(network.named_modules()).keys())  # one that it has is in use
    # DeepSeek and GLM number their multi-token-prediction layers after the last decoder layer.
    config, layer = network.config.get_text_config(), re.search(r"\blayers\.(\d+)\.", key)
    extra_layer_count = getattr(config, "num_nextn_predict_layers", 0)
    if not (layer and extra_layer_count):
        return False
    return bool(0 <= int(layer[1]) - config.num_hidden_layers < extra_layer_count)


def _format_keys(keys: list[str]) -> str:
    return keys[0] + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
