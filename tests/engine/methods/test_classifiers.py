import random
from types import SimpleNamespace

import model_builders
import numpy as np
import pytest
from case_builders import ListEventStore, build_endpoint_entry, write_case

from voirdire.engine.case.schema import build_case
from voirdire.engine.classifiers import training
from voirdire.engine.classifiers.encoder import Encoder
from voirdire.engine.classifiers.training import train_linear_heads
from voirdire.engine.core.events import ScoreEvent
from voirdire.engine.core.progress import run_to_completion
from voirdire.engine.explain.pooled_encoder_target import PooledEncoderTarget
from voirdire.engine.explain.subject import iter_attributions
from voirdire.engine.methods import classifier
from voirdire.engine.methods.method import ScoreTotals
from voirdire.engine.methods.multiclass import Multiclass
from voirdire.engine.methods.one_vs_all import OneVsAll
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.runner.session_runner import SessionRunner

LETTERS = {"ash": "abc", "elm": "xyz", "oak": "123", "fir": "!?%"}


def build_letter_model(letters):
    return lambda prompt: " ".join(random.Random(prompt).choices(letters, k=8))


@pytest.fixture
def settings(server, tiny_encoder):
    server.models |= {name: build_letter_model(letters) for name, letters in LETTERS.items()}
    server.models |= {"child": build_letter_model("xyzy"), "stranger": build_letter_model("!?%")}
    return {
        "suspects": [
            build_endpoint_entry(server, "child"),
            build_endpoint_entry(server, "stranger"),
        ],
        "bases": [build_endpoint_entry(server, "ash"), build_endpoint_entry(server, "elm")],
        "fillers": [build_endpoint_entry(server, "fir")],
        "methods": ["bleu", "multiclass", "one-vs-all"],
        "encoder": tiny_encoder,
        "budget": 24,
    }


def list_predictions(result):
    return [
        s["methods"][m]["pick"] for s in result["suspects"] for m in ("multiclass", "one-vs-all")
    ]


@pytest.mark.parametrize("recipe", ["quick", "paper", "prompt"])
def test_a_child_is_picked_and_a_stranger_gets_no_vote(
    cli, settings, tmp_path, monkeypatch, study_models, recipe
):
    settings |= {"encoder": study_models["masked"]} if recipe == "prompt" else {}
    monkeypatch.setattr(training, "LEARNING_RATE", 1e-2)  # a random encoder has further to go
    case = write_case(tmp_path / "case.toml", settings | {"recipe": recipe, "budget": 60})
    first = cli("run", case, "--json")
    assert list_predictions(first.json)[:2] == ["elm", "elm"]
    assert list_predictions(first.json)[3] is None
    again = cli("run", case, "--json")
    assert list_predictions(again.json) == list_predictions(first.json)
    assert "Fine-tuning" not in again.err and "Training" not in again.err


def test_the_prompt_recipe_says_that_it_needs_a_masked_model(cli, settings, tmp_path):
    case = write_case(tmp_path / "case.toml", settings | {"recipe": "prompt", "budget": 4})
    column = cli("run", case, "--json").suspect["methods"]["multiclass"]
    assert "needs a masked model" in column["unavailable"]


@pytest.mark.parametrize("method", ["multiclass", "one-vs-all"])
def test_an_audit_asks_the_suspect_nothing_and_is_stored(
    cli, server, settings, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(classifier, "HELD_OUT_COUNT", 4)
    session = cli("run", write_case(tmp_path / "case.toml", settings), "--json").json["session"]
    server.requests.clear()
    first, again = (cli("faithfulness", session, "--method", method, "--json") for _ in range(2))
    assert list(first.json["curves"]) == ["shapley", "ig", "attention", "random"]
    assert all(curve[0] == 1 > curve[-1] for curve in first.json["curves"].values())
    assert (again.json, "Trying" in again.err) == (first.json, False)
    assert not {"child", "stranger"} & {request.body["model"] for request in server.requests}


def test_other_columns_move_first_and_the_classifiers_catch_up(settings):
    journal = ListEventStore()
    work = SessionRunner(build_case(settings), journal)
    work.prepare()
    dossier = work.run().suspect_states["child"]
    assert next(event.method for event in journal if isinstance(event, ScoreEvent)) == "bleu"
    assert len(dossier.score_events["multiclass"]) == len(dossier.score_events["bleu"]) > 0


def test_a_new_base_costs_only_its_own_features(cli, server, settings, tmp_path, monkeypatch):
    cli("prepare", write_case(tmp_path / "case.toml", settings))
    encoded, features = [], Encoder.compute_features
    monkeypatch.setattr(
        Encoder, "compute_features", lambda e, t: encoded.extend(t) or features(e, t)
    )
    settings["bases"].append(build_endpoint_entry(server, "oak"))
    cli("prepare", write_case(tmp_path / "case.toml", settings))
    assert set("".join(encoded)) == set("123 ")


def test_cross_validation_keeps_a_prompt_to_one_side(cli, server, settings, tmp_path, monkeypatch):
    case = write_case(tmp_path / "case.toml", settings)
    result = cli("crossvalidate", case, "--folds", 4, "--json").json
    assert result == {"chance": 0.5, "folds": {"multiclass": [1] * 4, "one-vs-all": [1] * 4}}
    # Now only a leak could beat chance: the bases answer alike, and differently for each prompt.
    server.models["ash"] = server.models["elm"] = build_letter_model("abcxyz")
    assert cli("crossvalidate", case, "--json").json["folds"]["multiclass"] == [0.5] * 10


def aggregate_logits(kind, logits):
    method = kind(SimpleNamespace())
    values = [method.convert_logits(np.array(row)) for row in logits]
    totals = ScoreTotals(len(values[0]))
    for row in values:
        totals.add_scores(row)
    scores = method.aggregate_scores(totals)
    return scores, method.predict_base(scores)


def test_algorithm_3_averages_logits():
    assert aggregate_logits(Multiclass, [[[1, 0]], [[1, 0]], [[-2, 6]]]) == ((0, 2), 1)


def test_algorithm_4_takes_the_commonest_vote_which_may_be_none():
    first, second, nobody = [[0, 3], [0, 1]], [[9, 8], [0, 1]], [[1, 1], [2, 0]]
    assert aggregate_logits(OneVsAll, [first, second, second, nobody]) == ((0.25, 0.5), 1)
    assert aggregate_logits(OneVsAll, [first, second, nobody, nobody])[1] is None


def test_the_explainers_are_tried_on_responses_that_were_not_trained_on(settings, monkeypatch):
    trained, fit = [], Multiclass.fit_classifiers
    monkeypatch.setattr(Multiclass, "fit_classifiers", lambda m, g: trained.extend(g) or fit(m, g))
    work = SessionRunner(build_case(settings | {"methods": ["multiclass"]}), ListEventStore())
    work.prepare()
    work.run()
    tried = [
        subject.text
        for subject, _ in work.pipeline.method_runner.methods["multiclass"].iter_held_out_targets()
    ]
    assert len(tried) == classifier.HELD_OUT_COUNT
    assert not set(tried) & {*texts for texts in trained}


@pytest.mark.parametrize("architecture", model_builders.ENCODERS)
def test_to_the_quick_classifier_an_absent_word_is_no_sign_of_anything(tmp_path, architecture):
    folder = model_builders.build_model(
        tmp_path, architecture, kind="MaskedLM", initializer_range=0.2
    )
    encoder = Encoder(folder, ModelCache("cpu"), lambda _: None)
    heads = run_to_completion(
        train_linear_heads(encoder, [["one two", "three"], ["Monday", "May, June"]], [[0, 1]])
    )
    one, other = (
        PooledEncoderTarget(*heads.prepare_input(0, text), text, "word", 1)
        for text in ("one a two", "one I two")
    )
    without = np.array([[True, False, True]])
    assert one.compute_logits(without) == pytest.approx(other.compute_logits(without), abs=1e-4)
    assert one.compute_logits(without | True) == pytest.approx(
        heads.compute_logits([one.text])[:, 0], abs=1e-4
    )
    one.target = "the first"
    *_, found = iter_attributions(one, "ig")
    change = found.deletion_outputs[0] - found.deletion_outputs[-1]
    assert sum(token[2] for token in found.tokens) == pytest.approx(change, rel=0.03, abs=0.003)
