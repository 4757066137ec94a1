"""Edit saved checkpoints, and compare what voirdire loads with a reference model."""

import json
from contextlib import contextmanager
from pathlib import Path

import gguf
import model_builders
import pytest
import torch
from case_builders import open_model
from safetensors.torch import load_file, save_file

from voirdire.engine.core.errors import BadInput
from voirdire.engine.models.protocol import ScoringRequest

TEXT = "one, two, three, four, five"


@contextmanager
def edit_tensors(directory, filename="model.safetensors"):
    path = Path(directory) / filename
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path, {"format": "pt"})


def rename_tensors(directory, rename, filename="model.safetensors"):
    with edit_tensors(directory, filename) as tensors:
        tensors.update({rename(key): tensors.pop(key) for key in list(tensors)})


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def score_text(model, text=TEXT, memory=None):
    """The log-probability of each token after the first, as voirdire loads `model`."""
    (steps,) = open_model(str(model), memory=memory).score_tokens([ScoringRequest(text, 0)])
    return [step.logprob for step in steps]


@torch.no_grad()
def assert_loads_as(model, reference, text=TEXT, tokenizer=None, memory=None):
    ids = (tokenizer or model_builders.build_tokenizer())(text, return_tensors="pt").input_ids
    logprobs = reference(input_ids=ids).logits[0, :-1].log_softmax(-1)
    expected = logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()
    assert score_text(model, text, memory) == pytest.approx(expected, abs=3e-3)


def assert_refused(model, cause):
    """Loading `model` is bad input, with a message that names it and matches `cause`."""
    with pytest.raises(BadInput, match=cause) as raised:
        score_text(model)
    assert str(model) in str(raised.value)


def write_gguf(path, model, tensors=(), omitted="\0", **metadata):
    """Convert a tiny Qwen2 or Llama `model`, adding `tensors` and `metadata`."""
    architecture = model.config.model_type
    bpe = json.loads(model_builders.build_tokenizer().backend_tokenizer.to_str())["model"]
    metadata |= {
        "name": "tiny",
        "block_count": 2,
        "context_length": 256,
        "embedding_length": 32,
        "feed_forward_length": 64,
        "head_count": 4,
        "head_count_kv": 4,
        "layer_norm_rms_eps": 1e-6,
        "rope_freq_base": 1e4,
        "vocab_size": model_builders.VOCABULARY_SIZE,
        "tokenizer_model": "gpt2",
        "token_list": sorted(bpe["vocab"], key=bpe["vocab"].get),
        "token_types": [3, 3] + [1] * (model_builders.VOCABULARY_SIZE - 2),
        "token_merges": list(map(" ".join, bpe["merges"])),
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    writer = gguf.GGUFWriter(path, architecture)
    for name, value in metadata.items():
        getattr(writer, f"add_{name}")(value)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    for key, weight in model.state_dict().items():
        if architecture == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.reshape(4, 2, 4, 32).swapaxes(1, 2).reshape(32, 32)  # interleave RoPE
        if omitted not in key:
            writer.add_tensor(name_map.get_name(key, (".weight", ".bias")), weight.numpy())
    for name, tensor in dict(tensors).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path
