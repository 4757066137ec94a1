"""Apply or report the parts of a GGUF file that transformers drops without a warning."""

import re
from pathlib import Path
from typing import Any

lazy import gguf
lazy import torch
lazy from transformers import modeling_gguf_pytorch_utils as legacy_loader
lazy from transformers.integrations.gguf import reader, utils

from voirdire.engine.models.local.errors import CheckpointError

# Llama 3.1 and later store their RoPE scaling as one divisor for each frequency.
ROPE_DIVISORS = "rope_freqs.weight"
# transformers loads these outside its name map: the output layer and mixture-of-experts tensors.
SEPARATELY_LOADED = re.compile(r"^output\.weight$|_exps\.|exp_probs_b|ffn_gate_inp")


def apply_rope_scaling(config: Any, path: Path) -> None:
    """Copy the linear or YaRN scaling in the metadata of `path` to `config`."""
    metadata, _ = reader.read_gguf_metadata(str(path))
    prefix = f"{metadata['general.architecture']}.rope.scaling."
    rope_type, factor = metadata.get(f"{prefix}type", "linear"), metadata.get(f"{prefix}factor")
    parameters = getattr(config, "rope_parameters", None) or {}
    parameters = parameters.get("full_attention", parameters)  # Gemma 3 scales only these layers
    if not factor or rope_type == "none" or parameters.get("rope_type") != "default":
        return
    if rope_type not in ("linear", "yarn"):
        raise CheckpointError(f"its RoPE scaling, {rope_type!r}, is not supported in a GGUF file.")
    parameters.update(rope_type=rope_type, factor=factor)
    if rope_type == "yarn":
        parameters["original_max_position_embeddings"] = metadata.get(
            f"{prefix}original_context_length", config.max_position_embeddings
        )


def load_remaining_tensors(network: Any, path: Path) -> None:
    """Apply the RoPE divisors in `path` to `network`, and refuse any other unused tensor."""
    metadata, tensor_names = reader.read_gguf_metadata(str(path))
    architecture = metadata["general.architecture"]
    if utils.is_gguf_arch_supported(architecture):  # this loader reports unexpected keys itself
        return
    processor_class: Any = legacy_loader.TENSOR_PROCESSORS.get(
        architecture, legacy_loader.TensorProcessor
    )
    name_map = legacy_loader.get_gguf_hf_weights_map(network, processor_class())
    unused = {name for name in tensor_names if not SEPARATELY_LOADED.search(name)} - set(name_map)
    # Gemma 4's configuration already implies its divisors.
    if ROPE_DIVISORS in unused and architecture in ("llama", "gemma4"):
        unused.remove(ROPE_DIVISORS)
        if architecture == "llama":
            _divide_rope_frequencies(network.base_model.rotary_emb, path)
    if unused:
        raise CheckpointError(f"transformers would ignore its GGUF tensor {min(unused)}.")


def _divide_rope_frequencies(rotary_embedding: Any, path: Path) -> None:
    tensor = next(t for t in gguf.GGUFReader(path).tensors if t.name == ROPE_DIVISORS)
    frequencies = rotary_embedding.inv_freq
    rotary_embedding.inv_freq = frequencies / torch.tensor(tensor.data).to(frequencies)
