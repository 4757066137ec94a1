"""An adapter gives the outputs that it gives in peft, or is refused."""

import copy
import json
import shutil

import model_builders
import peft
import pytest
import torch
import transformers
from case_builders import open_model
from checkpoint_helpers import (
    TEXT,
    assert_loads_as,
    assert_refused,
    edit_tensors,
    rename_tensors,
    update_json,
)

from voirdire.engine.core.errors import BadInput
from voirdire.engine.models.local.checkpoint import Checkpoint
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.sessions import api

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
WEIGHTS = "adapter_model.safetensors"
NEW_TOKENS = ["<<first>>", "<<second>>"]
NEW_IDS = [model_builders.VOCABULARY_SIZE, model_builders.VOCABULARY_SIZE + 1]


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "adapter"


def load_base(tmp_path, auto_class="AutoModelForCausalLM", tied=False, **options):
    model_builders.build_decoder(tmp_path / "base", tie_word_embeddings=tied)
    return getattr(transformers, auto_class).from_pretrained(tmp_path / "base", **options)


def save_adapter(directory, base, config=None, save_embedding_layers="auto", **options):
    """Perturb every trainable parameter, and return the unmerged model."""
    options = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]} | options
    torch.manual_seed(1)
    model = peft.get_peft_model(base, config or peft.LoraConfig(r=4, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory, save_embedding_layers=save_embedding_layers)
    return model


def add_tokens(base, directory):
    tokenizer = copy.deepcopy(model_builders.build_tokenizer())
    tokenizer.add_tokens(NEW_TOKENS)
    tokenizer.save_pretrained(directory)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return tokenizer


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"module._orig_mod.{key}",
        lambda key: key.replace("base_model.model.", "base_model.model._orig_mod."),
        lambda key: key.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn."),
        lambda key: "_fsdp_wrapped_module." + key.replace(".q_", "._fsdp_wrapped_module.q_"),
    ],
)
def test_wrapper_names_are_removed_from_keys(tmp_path, directory, rename):
    model = save_adapter(directory, load_base(tmp_path))
    rename_tensors(directory, rename, WEIGHTS)
    assert_loads_as(directory, model)


@pytest.mark.parametrize("is_beside_base", [False, True])
@pytest.mark.parametrize("defect", ["prefix", "missing", "unexpected", "rank"])
def test_key_that_does_not_load_is_refused(tmp_path, directory, defect, is_beside_base):
    save_adapter(directory, load_base(tmp_path))
    if is_beside_base:
        shutil.copytree(tmp_path / "base", directory, dirs_exist_ok=True)
    with edit_tensors(directory, WEIGHTS) as tensors:
        key = min(tensors)
        if defect == "prefix":
            tensors.update({f"policy.{key}": tensors.pop(key) for key in list(tensors)})
        elif defect == "missing":
            del tensors[key]
        elif defect == "unexpected":
            tensors[key.replace("q_proj", "k_proj")] = tensors[key].clone()
        else:
            tensors[key] = torch.ones(2, 32)
    assert_refused(directory, r"the adapter of .*layers\.0\.self_attn\.[qk]_proj")


def test_adapter_beside_its_base_does_not_hide_missing_weights(tmp_path):
    save_adapter(tmp_path / "base", load_base(tmp_path))
    with edit_tensors(tmp_path / "base") as tensors:
        del tensors["model.norm.weight"]
    assert_refused(tmp_path / "base", "model.norm.weight")


def test_adapter_beside_its_base_has_its_own_weight_sample(tmp_path, directory):
    save_adapter(directory, load_base(tmp_path))
    shutil.copytree(tmp_path / "base", directory, dirs_exist_ok=True)
    samples = {
        open_model(str(path)).hash_weight_sample() for path in (tmp_path / "base", directory)
    }
    assert len(samples) == 2


@pytest.mark.parametrize("filename", [WEIGHTS, "adapter_config.json"])
def test_incomplete_adapter_beside_its_base_is_refused(tmp_path, filename):
    save_adapter(tmp_path / "base", load_base(tmp_path))
    (tmp_path / "base" / filename).unlink()
    assert_refused(tmp_path / "base", f"but no {filename}")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"], "save_embedding_layers": False},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": NEW_IDS, "save_embedding_layers": True},
        {"use_dora": True},
    ],
    ids=str,
)
def test_added_tokens_are_loaded(tmp_path, directory, tied, options):
    base = load_base(tmp_path, tied=tied)
    tokenizer = add_tokens(base, directory)
    model = save_adapter(directory, base, **options)
    assert_loads_as(directory, model, f"one{NEW_TOKENS[0]} two{NEW_TOKENS[1]}", tokenizer)


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_update_to_one_tied_layer_leaves_the_other_unchanged(tmp_path, directory, module):
    model = save_adapter(directory, load_base(tmp_path, tied=True), target_modules=[module])
    assert_loads_as(directory, model)


def test_replicated_layers_are_merged_separately(tmp_path, directory):
    model = save_adapter(directory, load_base(tmp_path), layer_replication=[(0, 2), (1, 2)])
    assert_loads_as(directory, model)


def test_added_tokens_stored_as_trainable_rows_are_loaded(tmp_path, directory):
    base = load_base(tmp_path, tied=True)
    tokenizer = add_tokens(base, directory)
    model = save_adapter(directory, base, None, False, trainable_token_indices=NEW_IDS)
    assert_loads_as(directory, model, f"one{NEW_TOKENS[0]} two", tokenizer)


@pytest.mark.parametrize(
    ("modules", "cause"), [(["embed_tokens"], "without storing"), (None, "702 tokens.*700 rows")]
)
def test_added_tokens_without_embeddings_are_refused(tmp_path, directory, modules, cause):
    add_tokens(base := load_base(tmp_path), directory)
    save_adapter(directory, base, save_embedding_layers=False, modules_to_save=modules)
    assert_refused(directory, cause)


def test_added_tokens_without_a_tokenizer_are_refused(tmp_path, directory):
    add_tokens(base := load_base(tmp_path), tmp_path / "elsewhere")
    save_adapter(directory, base)
    assert_refused(directory, "has no tokenizer")


@pytest.mark.parametrize("task_type", ["SEQ_CLS", None])
@pytest.mark.parametrize(("architecture", "label_count"), [("llama", 1), ("llama", 5), ("bert", 3)])
def test_classifier_adapter_is_explained(tmp_path, directory, architecture, label_count, task_type):
    base_directory = model_builders.build_model(
        tmp_path / "base", architecture, initializer_range=0.2
    )
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        base_directory, num_labels=label_count
    )
    head = ["score" if architecture == "llama" else "classifier"]
    model = save_adapter(
        directory, base, task_type=task_type, target_modules=None, modules_to_save=head
    )
    logits = (
        model(model_builders.build_tokenizer()(TEXT, return_tensors="pt").input_ids)
        .logits[0]
        .detach()
    )
    expected = logits.softmax(0).max().logit() if label_count > 1 else logits[0]
    result = api.explain(directory, TEXT)
    assert result["prediction"] == f"LABEL_{logits.argmax()}"
    assert result["output"] == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("task_type", "head"),
    [("TOKEN_CLS", "TokenClassification"), ("QUESTION_ANS", "QuestionAnswering")],
)
def test_adapter_for_another_task_is_refused(tmp_path, directory, task_type, head):
    save_adapter(directory, load_base(tmp_path, f"AutoModelFor{head}"), task_type=task_type)
    assert_refused(directory, head)
    with pytest.raises(BadInput, match=f"not a classifier.*{head}"):
        api.explain(directory, TEXT)


def test_classifier_adapter_cannot_generate_or_omit_its_head(tmp_path, directory):
    base = load_base(tmp_path, "AutoModelForSequenceClassification")
    save_adapter(directory, base, task_type="SEQ_CLS")
    assert_refused(directory, "SequenceClassification head")
    with edit_tensors(directory, WEIGHTS) as tensors:
        del tensors["base_model.model.score.weight"]
    with pytest.raises(BadInput, match=r"lack the head \(score"):
        api.explain(directory, TEXT)


def test_prompt_tuning_adapter_is_refused(tmp_path, directory):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    save_adapter(directory, load_base(tmp_path), config)
    assert_refused(directory, "PROMPT_TUNING")


def test_unknown_adapter_type_is_refused(tmp_path, directory):
    save_adapter(directory, load_base(tmp_path))
    update_json(directory / "adapter_config.json", peft_type="FUTURE")
    assert_refused(directory, r"adapter_config\.json.*FUTURE")


def test_adapter_on_another_adapter_is_refused(tmp_path, directory):
    save_adapter(directory, load_base(tmp_path))
    shutil.copytree(directory, tmp_path / "second")
    update_json(tmp_path / "second/adapter_config.json", base_model_name_or_path=str(directory))
    assert_refused(tmp_path / "second", "has an adapter too")


@pytest.mark.parametrize("budget_fraction", [0.7, 0.001])
def test_adapter_larger_than_the_budget_is_offloaded(tmp_path, directory, budget_fraction):
    model = save_adapter(directory, load_base(tmp_path), modules_to_save=["lm_head"])
    memory = ModelCache(
        "cpu", budget_fraction * open_model(str(directory)).size_bytes / 1e9, "float32"
    )
    assert_loads_as(directory, model, memory=memory)
    assert (
        "disk"
        in open_model(str(directory), memory=memory).load_engine().model.hf_device_map.values()
    )


@pytest.mark.parametrize(("revision", "suffix"), [(None, ""), ("unsloth", ""), ("v2", "@v2")])
def test_base_is_taken_at_the_recorded_revision(tmp_path, revision, suffix):
    settings = {"base_model_name_or_path": "owner/name", "revision": revision}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    assert Checkpoint(str(tmp_path)).read_adapter_base() == f"owner/name{suffix}"
