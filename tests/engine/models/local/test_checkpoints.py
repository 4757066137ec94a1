"""A checkpoint of an unusual kind is run rightly, or refused with the reason."""

import shutil

import model_builders
import peft
import pytest
import torch
import transformers as tf
from case_builders import open_model

from voirdire.engine.core.errors import BadInput
from voirdire.engine.models.protocol import Capability
from voirdire.engine.records import Decoding
from voirdire.sessions import api

PROMPTS = ["Monday", "one, two, three, four, five"]
SIZE = model_builders.ARCHITECTURES["llama"] | {"initializer_range": 0.5}
DECODER = (
    model_builders.COMMON_SETTINGS | SIZE | {"num_key_value_heads": 4, "tie_word_embeddings": False}
)


def save_model(folder, kind, config, tokenizer=None):
    torch.manual_seed(0)
    model = kind(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3) if weight.ndim == 2 else None
    model.save_pretrained(folder)
    (tokenizer or model_builders.build_tokenizer()).save_pretrained(folder)
    return model


def generate_texts(folder, prompts=PROMPTS):
    return [response.text for response in open_model(str(folder)).generate(prompts, Decoding(6))]


def compute_logits(model, text):
    return (
        model(model_builders.build_tokenizer()(text, return_tensors="pt").input_ids)
        .logits[0]
        .detach()
    )


def test_a_recurrent_models_answer_does_not_depend_on_its_batch(tmp_path):
    save_model(
        tmp_path,
        tf.RwkvForCausalLM,
        tf.RwkvConfig(**model_builders.COMMON_SETTINGS, hidden_size=32, num_hidden_layers=2),
    )
    assert generate_texts(tmp_path) == [generate_texts(tmp_path, [prompt])[0] for prompt in PROMPTS]


def test_an_ordinary_model_is_still_run_in_batches(tiny_models):
    assert open_model(tiny_models[0]).load_engine()._supports_batching


def test_an_encoder_decoder_and_a_missing_head_are_refused(tmp_path):
    with pytest.raises(BadInput, match="encoder-decoder"):
        generate_texts(model_builders.build_t5(tmp_path / "t5"))
    save_model(tmp_path, tf.LlamaModel, tf.LlamaConfig(**DECODER))
    with pytest.raises(BadInput, match=r"lack the head \(lm_head"):
        generate_texts(tmp_path)
    bare = save_model(
        tmp_path / "bert", tf.BertModel, tf.BertConfig(**model_builders.COMMON_SETTINGS, **SIZE)
    )
    bare.config.architectures = ["BertForSequenceClassification"]
    bare.config.save_pretrained(tmp_path / "bert")
    with pytest.raises(BadInput, match=r"lack the head \(classifier"):
        api.explain(tmp_path / "bert", "one")


def test_an_adapter_is_applied_alone_or_beside_its_base(tiny_models, tmp_path):
    lora = peft.LoraConfig(r=4, lora_alpha=64, init_lora_weights=False, fan_in_fan_out=True)
    tuned = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(tiny_models[0]), lora)
    alone, beside, merged = (tmp_path / name for name in ("alone", "beside", "merged"))
    for folder in (beside, merged):
        shutil.copytree(tiny_models[0], folder)
    tuned.save_pretrained(alone), tuned.save_pretrained(beside)
    tuned.merge_and_unload().save_pretrained(merged)
    assert (
        generate_texts(alone)
        == generate_texts(beside)
        == generate_texts(merged)
        != generate_texts(tiny_models[0])
    )
    assert (
        open_model(str(alone)).resolve_identity().weights_hash
        != open_model(tiny_models[0]).resolve_identity().weights_hash
    )


def test_a_tokenizer_without_offsets_writes_and_does_not_score(tmp_path):
    save_model(
        tmp_path,
        tf.LlamaForCausalLM,
        tf.LlamaConfig(**DECODER | {"vocab_size": 384}),
        tf.ByT5Tokenizer(),
    )
    assert Capability.SCORE not in open_model(str(tmp_path)).detect_capabilities()
    assert len(generate_texts(tmp_path)) == 2


@pytest.mark.parametrize("kind", ["image-text", "hybrid"])
def test_it_writes_and_is_explained_as_a_plain_pass_would_have_it(tmp_path, kind):
    if kind == "hybrid":
        layers = {
            "num_experts": 1,
            "num_experts_per_tok": 1,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
        }
        model = save_model(
            tmp_path,
            tf.JambaForCausalLM,
            tf.JambaConfig(**DECODER, **layers, use_mamba_kernels=False),
        )
    else:
        vision = SIZE | {"image_size": 28, "patch_size": 14}
        config = tf.Gemma3Config(
            text_config=DECODER | {"head_dim": 8}, vision_config=vision, mm_tokens_per_image=4
        )
        model = save_model(tmp_path, tf.Gemma3ForConditionalGeneration, config)
    best = compute_logits(model, "Note: one")[-1].softmax(0).max(0)
    assert generate_texts(tmp_path, ["Note: one", "a"])[0].startswith(
        model_builders.build_tokenizer().decode(best.indices)
    )
    found = api.explain(tmp_path, "one", template="Note: {text}")
    assert found["output"] == pytest.approx(best.values.logit().item(), abs=1e-3)


def test_a_multi_label_classifier_is_explained_by_the_labels_own_logit(tmp_path):
    config = tf.BertConfig(
        **model_builders.COMMON_SETTINGS,
        **SIZE,
        num_labels=3,
        problem_type="multi_label_classification",
    )
    model = save_model(tmp_path, tf.BertForSequenceClassification, config)
    assert api.explain(tmp_path, "one, two")["output"] == pytest.approx(
        compute_logits(model, "one, two").max().item(), abs=1e-4
    )


def test_every_explainer_reads_a_decoder_classifier_where_it_decides(tmp_path):
    save_model(tmp_path, tf.LlamaForSequenceClassification, tf.LlamaConfig(**DECODER))
    shapley, ig, attention, plain = (
        [token["score"] for token in api.explain(tmp_path, text, explainer)["tokens"]]
        for text, explainer in (
            *(("one two<end>", name) for name in ("shapley", "ig", "attention")),
            ("one two", "attention"),
        )
    )
    assert sum(ig) == pytest.approx(sum(shapley), rel=0.02)
    assert attention == pytest.approx([*plain, 0], abs=1e-5)


def test_a_start_token_in_the_template_goes_in_once(tmp_path):
    words = tf.PreTrainedTokenizerFast(
        tokenizer_object=model_builders.build_tokenizer().backend_tokenizer, bos_token="<end>"
    )
    words.backend_tokenizer.post_processor = model_builders.processors.TemplateProcessing(
        "<end> $A", None, [("<end>", 0)]
    )
    save_model(tmp_path, tf.LlamaForCausalLM, tf.LlamaConfig(**DECODER), words)
    assert api.explain(tmp_path, "one", template="<end>{text}") == api.explain(tmp_path, "one")
