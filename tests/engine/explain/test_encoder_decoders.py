"""Shapley values explain an encoder-decoder classifier. Every other use is refused."""

import model_builders
import pytest
import torch
import transformers

from voirdire.engine.classifiers.encoder import Encoder
from voirdire.engine.classifiers.fine_tuning import FineTunedClassifier
from voirdire.engine.core.errors import BadInput
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.sessions import api

SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
BART = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in SIZES.items()}
BART |= {"d_model": 32, "init_std": 0.3, "pad_token_id": 2}
ARCHITECTURES = {"bart": BART, "mbart": BART, "t5": model_builders.T5 | {"pad_token_id": 2}}


def save_classifier(directory, architecture="bart"):
    settings = model_builders.COMMON_SETTINGS | ARCHITECTURES[architecture] | {"num_labels": 3}
    config = transformers.AutoConfig.for_model(architecture, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(directory)
    model_builders.build_tokenizer(with_mask_token=True).save_pretrained(directory)
    return model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_shapley_explains_the_predicted_label(tmp_path, architecture):
    model = save_classifier(tmp_path, architecture)
    for text in ("one, two", "one<end>two"):
        ids = model_builders.build_tokenizer(with_mask_token=True)(
            text, return_tensors="pt"
        ).input_ids
        probability, label = model(input_ids=ids).logits[0].detach().softmax(0).max(0)
        result = api.explain(tmp_path, text, "shapley")
        assert result["prediction"] == f"LABEL_{label}"
        assert result["output"] == pytest.approx(probability.logit().item(), abs=1e-4)


def test_other_uses_are_refused(tmp_path):
    save_classifier(tmp_path)
    encoder = Encoder(str(tmp_path), ModelCache("cpu"), lambda _: None)
    for load in (
        lambda: api.explain(tmp_path, "one", "ig"),
        lambda: api.explain(tmp_path, "one", "attention"),
        lambda: api.explain(model_builders.build_t5(tmp_path / "t5"), "one"),
        lambda: encoder.network,
        lambda: FineTunedClassifier(encoder, 2, None, 16),
    ):
        with pytest.raises(BadInput, match="encoder-decoder"):
            load()


def test_tokenizer_without_a_final_eos_token_is_refused(tmp_path):
    save_classifier(tmp_path)
    model_builders.build_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(BadInput, match="EOS token"):
        api.explain(tmp_path, "one")
