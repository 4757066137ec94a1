"""Accept a quantized checkpoint only if its scales will be applied."""

from collections.abc import Mapping
from typing import Any

lazy import torch
lazy from transformers.quantizers.auto import AutoHfQuantizer

from voirdire.engine.models.local.errors import CheckpointError, summarize_error

# On recent GPUs these would run on kernels from the Hub, which are never fetched.
DEQUANTIZED_METHODS = frozenset({"fp8", "mxfp8", "mxfp4", "metal"})
QUANTIZATION_HINT = "Use an unquantized copy of the model, or serve this one and give its address."


def get_quantization_config(config: Any) -> dict[str, Any]:
    """The `quantization_config` of `config` or of its text model; empty if there is none."""
    configs = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(c, "quantization_config", None) for c in configs)), {})


def enable_dequantization(config: Any) -> None:
    quantization = get_quantization_config(config)
    if quantization.get("quant_method") in DEQUANTIZED_METHODS:
        quantization["dequantize"] = True


def validate_quantization(config: Any) -> None:
    """transformers ignores an unknown `quant_method`, and then reads the codes as weights."""
    if not (quantization := get_quantization_config(config)):
        return
    method = quantization.get("quant_method")
    is_bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    if not (method or is_bitsandbytes) or not AutoHfQuantizer.supports_quant_method(quantization):
        raise CheckpointError(
            f"transformers cannot apply its quantization (quant_method={method!r}). "
            f"{QUANTIZATION_HINT}"
        )
    try:
        quantizer = AutoHfQuantizer.from_config(dict(quantization), pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except (ImportError, RuntimeError, ValueError) as error:
        raise CheckpointError(
            f"its quantization (quant_method={method!r}) cannot be applied here: "
            f"{summarize_error(error).rstrip('.')}. {QUANTIZATION_HINT}"
        ) from error


def validate_scales(config: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Refuse a quantized matrix in `tensors` that would be cast to floats with no scale."""
    method = get_quantization_config(config).get("quant_method")
    if method not in (None, "fp8", "mxfp8"):
        return
    scaled_modules = {key.rpartition(".")[0] for key in tensors if "scale" in key.split(".")[-1]}
    for key, tensor in tensors.items():
        module, _, name = key.rpartition(".")
        if name != "weight" or tensor.ndim < 2:
            continue
        if method and tensor.itemsize == 1 and module not in scaled_modules:
            raise CheckpointError(f"its {method} quantization has no scale for {key}.")
        if not method and not tensor.is_floating_point():
            raise CheckpointError(
                f"{key} is {tensor.dtype}, but config.json names no quantization. "
                f"{QUANTIZATION_HINT}"
            )
