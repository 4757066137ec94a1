"""Which fillers a base gets, worked out with no download."""

import shutil

import model_builders
import pytest
import transformers

from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.schema import build_case
from voirdire.engine.core.errors import BadInput
from voirdire.engine.evidence.inheritance import null_thresholds
from voirdire.engine.evidence.inheritance.evidence import Inheritance
from voirdire.engine.models.catalogue.entries import list_catalogue_entries, lookup_model
from voirdire.engine.models.factory import ModelFactory
from voirdire.engine.models.local.checkpoint import Checkpoint
from voirdire.engine.models.local.model import LocalModel
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.protocol import Capability
from voirdire.engine.records import ModelIdentity


@pytest.fixture
def chosen(monkeypatch):
    """The Hub has every model but the `missing` ones, and nothing is on disk."""

    def build_evidence(*bases, missing="\0", **settings):
        def get_download_size(checkpoint):
            if missing in checkpoint.model:
                raise BadInput("gated")
            return 1

        monkeypatch.setattr(Checkpoint, "fetch_download_size", get_download_size)
        monkeypatch.setattr(Checkpoint, "_find_cached_snapshot", lambda _: None)
        monkeypatch.setattr(LocalModel, "detect_capabilities", lambda _: frozenset(Capability))
        factory = ModelFactory(ModelCache("cpu"), Credentials(), lambda _: None)
        return Inheritance(
            "inheritance", CandidateSet(build_case({"bases": bases} | settings), factory)
        )

    return build_evidence


def list_reference_names(kind):
    return [filler.name.split("/")[-1] for filler in kind.panel.references]


def get_threshold(kind):
    base = kind.panel.bases[0]
    return null_thresholds.get_minimum_threshold(base, kind.panel.list_independent_models(base))


def test_every_catalogued_parent_is_catalogued():
    assert all(lookup_model(known.parent) for known in list_catalogue_entries() if known.parent)
    assert all(lookup_model(known.id.upper()) == known for known in list_catalogue_entries())
    assert lookup_model("meta-llama/Meta-Llama-3.1-8B") == lookup_model("Llama-3.1-8B")


def test_every_base_of_up_to_15b_can_be_matched_with_a_few_fillers(chosen):
    for known in list_catalogue_entries():
        if known.parameter_count < 15e9:
            kind = chosen(known.id)
            assert not kind.obstacles(), known.id
            assert 3 <= len(list_reference_names(kind)) <= 6, (known.id, list_reference_names(kind))
            assert not known.parent or known.parent.split("/")[1] in list_reference_names(kind)


@pytest.mark.parametrize(
    ("base", "sibling", "least"),
    [
        ("Qwen/Qwen2.5-7B", "Qwen2.5-14B", null_thresholds.WITH_STRONGER_SIBLING),
        ("Qwen/Qwen2.5-0.5B", "Qwen2.5-1.5B", null_thresholds.WITH_STRONGER_SIBLING),
        ("meta-llama/Llama-3.2-1B", "Llama-3.2-3B", null_thresholds.WITH_STRONGER_SIBLING),
        ("google/gemma-2-9b", "gemma-2-2b", null_thresholds.WITH_WEAKER_SIBLING),
    ],
)
def test_the_bar_follows_the_best_sibling_to_be_had(chosen, base, sibling, least):
    kind = chosen(base)
    assert (sibling in list_reference_names(kind), get_threshold(kind)) == (True, least)


def test_a_filler_that_cannot_be_fetched_raises_the_bar(chosen):
    assert (
        get_threshold(chosen("google/gemma-2-9b", missing="gemma-2-2b"))
        == null_thresholds.WITHOUT_SIBLING
    )


def test_weak_fillers_allow_no_match_and_say_what_to_add(chosen):
    kind = chosen("Qwen/Qwen2-7B", fillers=["gpt2", "gpt2-large"], default_fillers=False)
    assert "Add, with --filler" in kind.obstacles()[0]


def test_a_fine_tune_whose_parent_cannot_be_fetched_allows_no_match(chosen):
    (obstacle,) = chosen("Qwen/Qwen3-8B", missing="Qwen3-8B-Base").obstacles()
    assert "derives from Qwen/Qwen3-8B-Base" in obstacle


def test_a_model_card_names_the_parent(chosen, tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models[0], tmp_path / "ours")
    (folder / "README.md").write_text("---\nbase_model: gpt2-medium\n---\nOurs.")
    (base,) = chosen(folder).panel.bases
    assert [parent.name for parent in base.parents] == ["openai-community/gpt2-medium"]


def test_a_catalogued_model_of_the_same_shape_may_be_the_parent(chosen, tmp_path):
    shape = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "vocab_size": 49160,
    }
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    transformers.LlamaConfig(**shape, **heads).save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("---\nbase_model: HuggingFaceTB/SmolLM2-135M\n---\n")
    (base,) = chosen(tmp_path).panel.bases
    assert [node.name for node in base.relatives] == ["HuggingFaceTB/SmolLM2-135M-Instruct"]


def test_a_copy_is_known_by_its_weights_and_the_lightest_tune_is_not(chosen, tiny_models, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models[0])
    for name in ("copy", "tune"):
        model.bfloat16().save_pretrained(tmp_path / name)
        model_builders.build_tokenizer().save_pretrained(tmp_path / name)
        model.transformer.h[0].attn.c_attn.weight.data *= 1.01
        kind = chosen(
            {"model": tmp_path / name, "parent": tiny_models[0]},
            fillers=tiny_models,
            default_fillers=False,
        )
        kind.panel.measure_relations()
        assert ("ash" in list_reference_names(kind)) == (name == "tune")


@pytest.mark.parametrize(
    ("base", "relative"),
    [
        ("meta-llama/Llama-3.1-8B", "meta-llama/Meta-Llama-3-8B"),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2-7B"),
        ("Qwen/Qwen2.5-0.5B", "Qwen/Qwen2-0.5B"),
        ("Qwen/Qwen2-0.5B", "Qwen/Qwen2.5-0.5B-Instruct"),
        ("microsoft/Phi-3-mini-4k-instruct", "microsoft/Phi-3.5-mini-instruct"),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "Qwen/Qwen2.5-Math-7B-Instruct"),
    ],
)
def test_a_continuation_is_never_an_independent_model(chosen, base, relative):
    panel = chosen(base, fillers=[relative]).panel
    assert relative not in [node.name for node in panel.list_independent_models(panel.bases[0])]


def save_gpt2_shaped_config(directory):
    transformers.GPT2Config().save_pretrained(directory)
    return str(directory)


def test_an_architecture_makes_no_sibling_and_lowers_no_threshold(chosen, tmp_path):
    test = chosen({"model": save_gpt2_shaped_config(tmp_path), "parent": "none"})
    (base,) = test.panel.bases
    assert base.family is None
    assert not any(map(base.is_sibling_of, test.panel.references))
    assert get_threshold(test) == null_thresholds.WITHOUT_SIBLING


def test_a_base_of_unknown_ancestry_is_blocked_and_nothing_is_fetched_for_it(chosen, tmp_path):
    test = chosen(save_gpt2_shaped_config(tmp_path))
    (obstacle,) = test.obstacles()
    assert "--parent" in obstacle
    assert "openai-community/gpt2" in obstacle
    assert list_reference_names(test) == []


def test_a_fine_tune_has_its_parents_siblings(chosen, tmp_path):
    test = chosen({"model": save_gpt2_shaped_config(tmp_path), "parent": "gpt2"})
    assert {"gpt2", "gpt2-medium"} <= set(list_reference_names(test))
    assert get_threshold(test) == null_thresholds.WITH_STRONGER_SIBLING


def test_a_default_reference_that_fails_to_load_is_replaced(chosen, monkeypatch):
    def measure_loss(model):
        if model.name.endswith("gpt2-medium"):
            raise BadInput("the download was interrupted")
        return 1.0

    test = chosen("openai-community/gpt2")
    assert "gpt2-medium" in list_reference_names(test)
    monkeypatch.setattr(null_thresholds, "measure_loss", measure_loss)
    monkeypatch.setattr(
        LocalModel, "resolve_identity", lambda model: ModelIdentity(model.name, model.name)
    )
    monkeypatch.setattr(LocalModel, "cache_key", property(lambda model: model.name))
    test.prepare()
    assert "gpt2-medium" not in list_reference_names(test)
    assert len(list_reference_names(test)) >= 3
