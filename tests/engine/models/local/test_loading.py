"""Revisions and subfolders, precision, and placement."""

import shutil

import huggingface_hub
import model_builders
import numpy as np
import pytest
import torch
import transformers
from case_builders import open_model

from voirdire.engine.models.local import model_cache
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.protocol import ScoringRequest
from voirdire.engine.records import Decoding

PROMPTS = ["Monday", "one, two, three, four, five"]


def generate_texts(model):
    return [response.text for response in model.generate(PROMPTS, Decoding(6))]


def score_prompt(model):
    return [step.logprob for step in model.score_tokens([ScoringRequest(PROMPTS[1], 0)])[0]]


def test_a_revision_and_a_subfolder_name_their_own_weights(tiny_models, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--owner--name/refs").mkdir(parents=True)
    (refs / "main").write_text("a" * 40), (refs / "v2").write_text("b" * 40)
    for model, place in zip(tiny_models, ("a" * 40, "b" * 40, "b" * 40 + "/step/9"), strict=True):
        shutil.copytree(model, refs.parent / "snapshots" / place)
    found = [open_model(f"owner/name{rest}") for rest in ("", "@v2", "/step/9@v2")]
    assert list(map(generate_texts, found)) == [
        generate_texts(open_model(model)) for model in tiny_models
    ]
    assert [model.resolve_identity().revision[0] for model in found] == ["a", "b", "b"]


def test_a_model_larger_than_the_budget_is_offloaded_and_answers_alike(tiny_models):
    whole = open_model(tiny_models[0])
    cramped = open_model(
        tiny_models[0], memory=ModelCache("cpu", 0.9 * whole.size_bytes / 1e9, "float32")
    )
    assert "disk" in cramped.load_engine().model.hf_device_map.values()
    assert (generate_texts(cramped), score_prompt(cramped)) == (
        generate_texts(whole),
        score_prompt(whole),
    )
    assert cramped.load_engine().hash_weight_sample() == whole.load_engine().hash_weight_sample()


def test_a_model_goes_to_the_roomiest_gpu_or_over_them_all(monkeypatch):
    monkeypatch.setattr(ModelCache, "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (1000 * (gpu + 1), 0))
    assert ModelCache().budget_bytes == 3000 * model_cache.FREE_MEMORY_FRACTION
    assert ModelCache().plan_placement(1500) == {"device_map": {"": 1}}
    assert ModelCache().plan_placement(2000)["max_memory"].keys() == {0, 1, "cpu"}


@pytest.mark.parametrize(
    ("quick", "parameters", "published", "expected"),
    [
        (True, 1e8, torch.bfloat16, torch.bfloat16),
        (True, 1e8, torch.float16, torch.float32),
        (True, 8e9, torch.float16, torch.bfloat16),
        (False, 8e9, torch.bfloat16, torch.float32),
    ],
)
def test_bfloat16_is_the_default_where_it_is_quick_and_as_good(
    monkeypatch, quick, parameters, published, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": quick})
    assert ModelCache("cpu", 100).select_dtype(parameters, published) == expected


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_in_16_bits_large_logits_keep_their_differences(tmp_path, precision):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_builders.build_model(tmp_path, initializer_range=0.1, tie_word_embeddings=False)
    )
    model.lm_head.weight.data[:, 0] = 1
    model.transformer.ln_f.bias.data[0] = -100
    model.save_pretrained(tmp_path)
    half = open_model(str(tmp_path), memory=ModelCache("cpu", None, precision))
    assert np.allclose(score_prompt(half), score_prompt(open_model(str(tmp_path))), atol=0.03)
    assert half.load_engine().model.dtype == getattr(torch, precision)
    assert half.loader.config.dtype == torch.float32


def test_a_shortcut_that_gives_no_numbers_is_not_used(tiny_models, monkeypatch):
    expected, model = score_prompt(open_model(tiny_models[0])), open_model(tiny_models[0])
    broken = torch.full((1, model_builders.VOCABULARY_SIZE), torch.nan)
    monkeypatch.setattr(model.load_engine(), "_compute_logits_at", lambda *_: broken)
    assert score_prompt(model) == pytest.approx(expected, abs=2e-3)
