import model_builders
import numpy as np
import pytest
import torch
import transformers
from captum.attr import LayerIntegratedGradients

from voirdire.engine.explain.huggingface_model import ExplainOptions, HuggingFaceModel
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.local.model_cache import ModelCache

TEXT = "one, two, three"
TEXTS = ["Hello . This is an example", "这部电影很好看", "Great 😊", "naïve ", "a\n\nb", "one", ""]
MODEL_TYPES = {
    "classifier": ("bert", "SequenceClassification"),
    "masked": ("bert", "MaskedLM"),
    "decoder": ("llama", "CausalLM"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: model_builders.build_model(
            tmp_path_factory.mktemp(name), build, kind=kind, initializer_range=0.2
        )
        for name, (build, kind) in MODEL_TYPES.items()
    }


@pytest.fixture
def explained(cli, folders):
    def run_explain(kind, text, explainer, *options):
        model = "--model", folders[kind], "--explainer", explainer
        return cli("explain", *model, "--text", text, "--json", *options).json

    return run_explain


def get_scores(result):
    return [token["score"] for token in result["tokens"]]


def build_target(folder, **question):
    return HuggingFaceModel(ModelLoader(folder, ModelCache("cpu"), print)).build_target(
        ExplainOptions(TEXT, **question)
    )


@pytest.mark.parametrize("kind", MODEL_TYPES)
@pytest.mark.parametrize("explainer", ["attention", "ig", "shapley"])
def test_the_text_reads_as_it_was_written(explained, kind, explainer):
    for text in TEXTS:
        tokens = explained(kind, text, explainer)["tokens"]
        assert "".join(token["text"] for token in tokens) == text
        assert all(text[token["start"] : token["end"]] == token["text"] for token in tokens)


def test_words_join_their_tokens(explained):
    tokens = explained("classifier", "Hello, naïve 好看", "attention", "--unit", "word")["tokens"]
    assert [token["text"] for token in tokens if token["text"].strip()] == [
        *["Hello,", "naïve", "好", "看"]
    ]


def test_attention_matches_a_direct_computation(explained, folders):
    model = transformers.AutoModel.from_pretrained(
        folders["classifier"], attn_implementation="eager"
    )
    ids = model_builders.build_tokenizer(with_mask_token=True)(TEXT, return_tensors="pt").input_ids
    row = model(ids, output_attentions=True).attentions[-1][0, :, 0, 1:-1].mean(0)
    expected = (row / row.sum()).tolist()
    assert get_scores(explained("classifier", TEXT, "attention")) == pytest.approx(
        expected, abs=1e-6
    )


def test_ig_matches_captum_and_reports_its_remainder(explained, folders):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folders["classifier"])
    tokenizer = model_builders.build_tokenizer(with_mask_token=True)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    empty, best = ids.clone(), int(model(ids).logits.argmax())
    empty[0, 1:-1] = tokenizer.mask_token_id

    def compute_log_odds(rows):
        logits = model(rows).logits
        return logits[:, best] - logits[:, 1 - best]

    peer = LayerIntegratedGradients(compute_log_odds, model.get_input_embeddings())
    expected = peer.attribute(ids, empty, n_steps=300)[0, 1:-1].sum(-1)
    result = explained("classifier", TEXT, "ig")
    assert get_scores(result) == pytest.approx(
        expected.tolist(), abs=0.02 * expected.abs().max().item()
    )
    change = (compute_log_odds(ids) - compute_log_odds(empty)).item()
    assert sum(get_scores(result)) + result["completeness_error"] == pytest.approx(change, abs=1e-4)


def test_a_cached_prefix_changes_no_output(folders):
    prefix, tokenizer = "Monday, Tuesday, Wednesday:\n", model_builders.build_tokenizer()
    found = build_target(folders["decoder"], template=prefix + "{text}\n", token=3)
    model = transformers.AutoModelForCausalLM.from_pretrained(folders["decoder"])
    ids = tokenizer(prefix + TEXT + "\n", return_tensors="pt").input_ids
    ids = model.generate(ids, max_new_tokens=3, do_sample=False)
    chance = model(ids[:, :-1]).logits[0, -1].softmax(0)[ids[0, -1]]
    whole = found.outputs(np.ones((2, len(found.spans)), bool))
    assert whole == pytest.approx([torch.logit(chance).item()] * 2, abs=1e-4)
    assert found.prediction == tokenizer.decode(ids[0, -1])


def test_a_decoders_target_is_its_label_if_it_writes_one(folders):
    first, *later = (build_target(folders["decoder"], token=n).prediction for n in range(1, 9))
    label = next(word for word in later if word[:1] == " " and word[1:].isalpha() and word != first)
    assert build_target(folders["decoder"], labels=(label.strip(),)).prediction == label
    assert build_target(folders["decoder"], labels=("a",)).prediction in (
        first,
        " a",
        "a",
        "A",
        " A",
    )


def test_a_verbaliser_gives_the_classes(explained):
    options = "--template", "{text} so {mask}", "--labels", "a,s", "--target"
    for_a, for_s = (explained("masked", TEXT, "shapley", *options, word) for word in "as")
    assert for_a["prediction"] == for_s["prediction"] in ("a", "s")
    assert get_scores(for_a) == pytest.approx([-score for score in get_scores(for_s)], abs=1e-5)


def test_text_past_the_window_is_marked(explained):
    result = explained("classifier", "one " * 900, "attention")
    assert result["unexplained_from"] == result["tokens"][-1]["end"] < 3600


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("masked", ["--template", "{text}"], "needs {mask}"),
        ("decoder", ["--template", "none"], "{text} once"),
        ("masked", ["--labels", "qzqzqz,a"], "must be one"),
        ("classifier", ["--target", "other"], "LABEL_0"),
    ],
)
def test_a_bad_question_is_refused(cli, folders, kind, options, message):
    result = cli("explain", "--model", folders[kind], "--text", TEXT, *options)
    assert (result.status, message in result.err) == (2, True)


def test_the_coloured_output_keeps_text_as_text(cli, folders):
    result = cli("explain", "--model", folders["classifier"], "--text", "[/INST]\x1b[2J\udc80")
    assert "[/INST]␛[2J" in result.out
    assert "\x1b" not in result.out


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "roberta"])
def test_running_the_last_layer_at_one_position_changes_no_output(tmp_path, architecture):
    folder = model_builders.build_model(
        tmp_path, architecture, kind="MaskedLM", initializer_range=0.2
    )
    found = build_target(folder, template="{text} so {mask} then")
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    ids = model_builders.build_tokenizer(with_mask_token=True)(
        f"{TEXT} so <mask> then", return_tensors="pt"
    ).input_ids
    logits = found.compute_logits(np.ones((1, len(found.spans)), bool))
    assert torch.allclose(logits, model(ids).logits[ids == 1], atol=1e-4)
