"""A GGUF file loads as the model that it was converted from, or is refused."""

import gguf
import model_builders
import pytest
import torch
from case_builders import open_model
from checkpoint_helpers import assert_loads_as, assert_refused, write_gguf
from hypothesis import given
from hypothesis import strategies as st

from voirdire.engine.models.local.errors import CheckpointError
from voirdire.engine.models.local.gguf_header import extract_header
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.records import Decoding
from voirdire.sessions import api


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A Qwen2 model, its directory, and its GGUF file."""
    directory = tmp_path_factory.mktemp("gguf")
    model = model_builders.build_decoder(directory / "original", "qwen2")
    return model, directory / "original", write_gguf(directory / "tiny.gguf", model)


def test_gguf_file_matches_its_source_model(converted):
    model, directory, path = converted
    assert_loads_as(path, model)
    actual, expected = (
        open_model(str(source)).generate(["Monday", "one, two"], Decoding(6))
        for source in (path, directory)
    )
    assert actual == expected
    actual, expected = (api.explain(source, "one, two")["output"] for source in (path, directory))
    assert actual == pytest.approx(expected, abs=1e-3)
    assert_refused(path.parent, r"Name one of its GGUF files.*tiny\.gguf")


def test_incomplete_or_corrupt_file_is_refused(converted, tmp_path):
    path = write_gguf(tmp_path / "part.gguf", converted[0], omitted="layers.1")
    assert_refused(path, r"lack weights \(model\.layers\.1")
    (tmp_path / "corrupt.gguf").write_text("not a model")
    assert_refused(tmp_path / "corrupt.gguf", "GGUF")


def test_tensor_that_transformers_drops_is_refused(converted, tmp_path):
    bias = {"blk.0.ffn_down.bias": torch.ones(32)}
    assert_refused(write_gguf(tmp_path / "a.gguf", converted[0], bias), "blk.0.ffn_down.bias")


@pytest.mark.parametrize("rope_type", ["linear", "yarn"])
def test_rope_scaling_in_metadata_is_applied(tmp_path, rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 1e4, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 64} if rope_type == "yarn" else {}
    model = model_builders.build_decoder(
        tmp_path, "qwen2", rope_parameters=rope, max_position_embeddings=256
    )
    path = write_gguf(
        tmp_path / "a.gguf",
        model,
        rope_scaling_type=gguf.RopeScalingType(rope_type),
        rope_scaling_factor=4.0,
        rope_scaling_orig_ctx_len=64,
    )
    assert_loads_as(path, model)


def test_llama_3_rope_divisors_are_applied(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    model = model_builders.build_decoder(tmp_path / "original", rope_parameters=rope)
    divisors = 1e4 ** -(torch.arange(4) / 4) / model.model.rotary_emb.inv_freq
    assert_loads_as(write_gguf(tmp_path / "a.gguf", model, {"rope_freqs.weight": divisors}), model)


def test_file_larger_than_the_budget_is_offloaded(converted):
    model, _, path = converted
    memory = ModelCache("cpu", 0.7 * 4 * model.num_parameters() / 1e9, "float32")
    assert_loads_as(path, model, memory=memory)
    assert "disk" in open_model(str(path), memory=memory).load_engine().model.hf_device_map.values()


def test_extracted_header_keeps_metadata_and_tensor_names(converted, tmp_path):
    content = converted[2].read_bytes()
    (path := tmp_path / "a.gguf").write_bytes(extract_header(lambda start, end: content[start:end]))
    actual, expected = (
        ({k: field.contents() for k, field in file.fields.items()}, [t.name for t in file.tensors])
        for file in (gguf.GGUFReader(path), gguf.GGUFReader(converted[2]))
    )
    assert actual == expected


@given(st.data())
def test_truncated_header_is_refused(converted, data):
    content = converted[2].read_bytes()
    header_length = len(extract_header(lambda start, end: content[start:end]))
    truncated = content[: data.draw(st.integers(0, header_length - 1))]
    with pytest.raises(CheckpointError, match="truncated"):
        extract_header(lambda start, end: truncated[start:end])
