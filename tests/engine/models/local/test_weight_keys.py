"""Missing, unexpected, mismatched and quantized tensors."""

import model_builders
import pytest
import torch
import transformers
from checkpoint_helpers import (
    assert_loads_as,
    assert_refused,
    edit_tensors,
    rename_tensors,
    update_json,
)

from voirdire.engine.classifiers.encoder import Encoder
from voirdire.engine.classifiers.fine_tuning import ClozePrompt, FineTunedClassifier
from voirdire.engine.core.errors import BadInput
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.sessions import api

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}


def open_encoder(directory):
    return Encoder(str(directory), ModelCache("cpu"), lambda _: None)


@torch.no_grad()
def quantize_to_fp8(directory, model, scale_name, **config):
    """Store the projections as FP8 with a scale for each block, and round `model` to match."""
    with edit_tensors(directory) as tensors:
        for key, weight in model.named_parameters():
            if key.endswith("_proj.weight"):
                scale = weight.abs().max() / 448
                tensors[key] = (weight / scale).to(torch.float8_e4m3fn)
                weight.copy_(tensors[key].float() * scale)
                if scale_name:
                    block_counts = [size // 16 for size in weight.shape]
                    tensors[key.replace("weight", scale_name)] = scale.repeat(block_counts)
    if config:
        update_json(directory / "config.json", quantization_config=config)


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.q_proj.lora_A.default.weight",
        "model.layers.2.mlp.up_proj.weight",
        "lm_head.bias",
        "lm_head.lora_B.weight",
        "score.weight",
    ],
)
def test_tensor_that_would_be_ignored_is_refused(tmp_path, key):
    model_builders.build_decoder(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        tensors[key] = torch.ones(32)
    assert_refused(tmp_path, f"would ignore \\({key}")


def test_tensors_that_do_not_affect_text_are_ignored(tmp_path):
    model = model_builders.build_decoder(
        tmp_path, tie_word_embeddings=True, num_nextn_predict_layers=1
    )
    with edit_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        for key in (
            "model.layers.0.self_attn.rotary_emb.inv_freq",
            "model.layers.0.attn.attention.masked_bias",
            "model.layers.0.attn.attention.bias",
            "model.layers.2.eh_proj.weight",
            "mtp.layers.0.mlp.up_proj.weight",
            "model.vision_tower.blocks.0.attn.qkv.weight",
            "visual.merger.mlp.0.weight",
            "multi_modal_projector.linear_1.weight",
            "v_head.summary.weight",
        ):
            tensors[key] = torch.ones(4)
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod."])
def test_wrapper_names_are_removed_from_keys(tmp_path, prefix):
    model = model_builders.build_decoder(tmp_path, tie_word_embeddings=True)
    rename_tensors(tmp_path, lambda key: prefix + key.replace("mlp.", "_fsdp_wrapped_module.mlp."))
    assert_loads_as(tmp_path, model)


def test_unknown_prefix_is_refused_with_both_names(tmp_path):
    model_builders.build_decoder(tmp_path)
    rename_tensors(tmp_path, lambda key: f"policy.{key}")
    assert_refused(tmp_path, r"lack weights \(lm_head.*would ignore \(policy\.model")


def test_mismatched_shape_is_refused_with_both_shapes(tmp_path):
    model_builders.build_decoder(tmp_path)
    update_json(tmp_path / "config.json", intermediate_size=48)
    assert_refused(tmp_path, r"down_proj\.weight has shape \(32, 64\).*\(32, 48\)")


def test_classifier_with_tied_embeddings_cannot_generate(tmp_path):
    model_builders.build_model(tmp_path, "gpt2", kind="SequenceClassification")
    assert_refused(tmp_path, "SequenceClassification head")


@pytest.mark.parametrize("defect", ["missing", "unexpected", "mismatched"])
def test_encoder_with_a_defective_body_is_refused_for_every_use(tmp_path, defect):
    model_builders.build_model(tmp_path, "bert", kind="MaskedLM")
    key = f"bert.encoder.layer.{2 if defect == 'unexpected' else 1}.output.dense.bias"
    with edit_tensors(tmp_path) as tensors:
        tensors[key] = torch.ones(5)
        if defect == "missing":
            del tensors[key]
    encoder = open_encoder(tmp_path)
    for load in (
        lambda: encoder.network,
        lambda: FineTunedClassifier(encoder, 3, None, 16),
        lambda: FineTunedClassifier(encoder, 3, ClozePrompt("{text} {mask}"), 16),
        lambda: api.explain(tmp_path, "one"),
    ):
        with pytest.raises(BadInput, match=key.removeprefix("bert.")):
            load()


@pytest.mark.parametrize("head", ["PreTraining", "MaskedLM", "SequenceClassification"])
def test_encoder_may_have_any_head_where_it_gets_a_new_one(tmp_path, head):
    encoder = open_encoder(model_builders.build_model(tmp_path, "bert", kind=head))
    expected = transformers.AutoModel.from_pretrained(tmp_path).encoder.state_dict()
    classifier = FineTunedClassifier(encoder, 3, None, 16)
    torch.testing.assert_close(encoder.network.encoder.state_dict(), expected)
    torch.testing.assert_close(classifier.network.bert.encoder.state_dict(), expected)
    assert classifier.compute_logits([["one"]]).shape == (1, 3)
    assert api.explain(tmp_path, "one")["tokens"]


def test_prompt_classifier_requires_the_masked_model_head(tmp_path):
    model_builders.build_model(tmp_path, "bert", kind="MaskedLM")
    with edit_tensors(tmp_path) as tensors:
        del tensors["cls.predictions.transform.dense.weight"]
    with pytest.raises(BadInput, match=r"lack the head \(cls\.predictions"):
        FineTunedClassifier(open_encoder(tmp_path), 2, ClozePrompt("{text} {mask}"), 16)
    assert_refused(tmp_path, r"lack the head \(cls\.predictions")


@pytest.mark.parametrize("has_recent_gpu", [False, True])
def test_block_fp8_is_dequantized(tmp_path, monkeypatch, has_recent_gpu):
    model = model_builders.build_decoder(tmp_path)
    quantize_to_fp8(tmp_path, model, "weight_scale_inv", **BLOCK_FP8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_recent_gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert_loads_as(tmp_path, model)


def test_mxfp8_with_exponent_scales_is_dequantized(tmp_path):
    model, key = model_builders.build_decoder(tmp_path), "model.layers.0.mlp.up_proj.weight"
    with edit_tensors(tmp_path) as tensors:
        tensors[key] = (tensors[key] * 4).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.full((64, 1), 0.25).to(torch.float8_e8m0fnu)
        model.get_parameter(key).data = tensors[key].float() / 4
    config = BLOCK_FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    update_json(tmp_path / "config.json", quantization_config=config)
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize(
    ("scale_name", "config", "cause"),
    [
        ("weight_scale", {"quant_method": "modelopt"}, "quantization.*modelopt"),
        ("weight_scale", {"quant_method": "nvfp4"}, "quantization.*nvfp4"),
        ("scales", {"bits": 4, "group_size": 64}, "quantization"),
        ("weight_scale", {}, "quantization would not be applied.*weight_scale"),
        ("weight_scale_inv", {}, "quantization would not be applied.*weight_scale_inv"),
        ("weight_scale", BLOCK_FP8, "quantization would not be applied.*weight_scale"),
        ("", BLOCK_FP8, "fp8 quantization has no scale"),
    ],
)
def test_unapplied_scales_are_refused(tmp_path, scale_name, config, cause):
    quantize_to_fp8(tmp_path, model_builders.build_decoder(tmp_path), scale_name, **config)
    assert_refused(tmp_path, cause)


def test_integer_weights_without_a_quantization_config_are_refused(tmp_path):
    model_builders.build_decoder(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"] = (100 * tensors["lm_head.weight"]).to(torch.int8)
    assert_refused(tmp_path, "int8.*quantization")


@pytest.mark.parametrize("role", ["--base", "--suspect"])
def test_check_refuses_unsupported_quantization(cli, tmp_path, tiny_models, role):
    model_builders.build_decoder(directory := tmp_path / "model")
    update_json(directory / "config.json", quantization_config={"quant_method": "exl3"})
    models = {"--base": tiny_models[0], "--suspect": tiny_models[1], role: directory}
    result = cli("check", "--methods", "bleu", *(item for pair in models.items() for item in pair))
    assert (result.status, "exl3" in result.err) == (2, True)
