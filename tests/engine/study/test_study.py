import csv
import io
from contextlib import closing
from itertools import product

import pytest
import torch
from study_builders import write_study

from voirdire.engine.classifiers import templates, verbalisers
from voirdire.engine.classifiers.fine_tuning import (
    ClozePrompt,
    FineTunedClassifier,
    TrainingSchedule,
)
from voirdire.engine.core.progress import run_to_completion
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.records import ExplainerTrial
from voirdire.engine.study import grid, tables
from voirdire.engine.study.grid import Cell
from voirdire.engine.study.prompts import build_few_shot_prefix
from voirdire.engine.study.results import StudyResults
from voirdire.engine.study.runner import StudyRunner
from voirdire.engine.study.schema import SAMPLE_DATA_PATH, load_study
from voirdire.sessions.storage.study_store import StudyStore

TRAINING_METHODS = ("fine-tuned", "manual", "bitfit", "bff", "decoder")
EXAMPLES = [(["one, two"], 0), (["three"], 1), (["four, five"], 0), (["six, one"], 1)]


def open_loader(folder):
    return ModelLoader(folder, ModelCache("cpu"), lambda _: None)


@pytest.mark.parametrize("pairs", [False, True])
def test_every_kind_of_model_gets_every_figure(cli, tmp_path, study_models, pairs):
    study = write_study(
        tmp_path, study_models, TRAINING_METHODS, pairs, least_steps=3, test_examples=2
    )
    result = cli("study", study, "--json")
    assert result.err.startswith("To run: 5 of 5 cells, in roughly")
    figures = {(row["model"], row["explainer"]): row for row in result.json["figures"]}
    assert list(figures) == list(
        product(TRAINING_METHODS, ("attention", "ig", "shapley", "random"))
    )
    for row in figures.values():
        assert 0 < row["plausibility"]["low"] <= row["plausibility"]["high"] <= 1
        assert row["size"] == (8 if row["model"] == "decoder" else 16)
    prompts = {cell["model"]: cell["prompt"] for cell in result.json["cells"]}
    assert prompts["bff"].split(" · ")[0] != prompts["manual"].split(" · ")[0]


def test_the_word_that_settles_the_label_is_found(cli, tmp_path, study_models):
    study = write_study(tmp_path, study_models, sizes=[32], least_steps=80, test_examples=12)
    result = cli("study", study, "--json").json
    figures = {(row["model"], row["explainer"]): row for row in result["figures"]}
    found, floor = figures["fine-tuned", "shapley"], figures["fine-tuned", "random"]
    assert found["f1"] == 1
    assert found["plausibility"]["value"] > floor["plausibility"]["value"]
    assert found["faithfulness"]["value"] < floor["faithfulness"]["value"]
    assert result["differences"][0]["first"] == "prompt-based"


def test_a_study_goes_on_where_it_stopped_and_knows_when_its_data_changes(
    cli, tmp_path, study_models
):
    study = write_study(tmp_path, study_models, least_steps=3)
    with closing(StudyStore()) as studies:
        next(StudyRunner(load_study(study), studies).run_cells())
    resumed = cli("study", study, "--json")
    assert "1 of 2 cells" in resumed.err and "Cell 1" not in resumed.err
    again = cli("study", study, "--json")
    assert (again.json, again.err) == (resumed.json, "All 2 cells are stored.\n")
    (data := tmp_path / "own.jsonl").write_text(data.read_text().replace("six", "ten"))
    assert "2 of 2 cells" in cli("study", study).err


def test_exports_keep_text_as_text(cli, tmp_path, study_models):
    study = write_study(tmp_path, study_models, ["manual"], least_steps=1, title="<script>")
    study.write_text(study.read_text().replace('name = "manual"', 'name = "=1+1"'))
    (data := tmp_path / "own.jsonl").write_text(data.read_text().replace("one,", "<script>"))
    page = cli("study", study, "--format", "html").out
    assert "<script" not in page
    assert "text-decoration: underline" in page and "<polyline" in page
    rows = list(csv.DictReader(io.StringIO(cli("study", study, "--format", "csv").out)))
    assert [row["model"] for row in rows] == ["'=1+1"] * 4
    assert float(rows[0]["faithfulness_low"]) <= float(rows[0]["faithfulness_high"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sizes": [5000]}, "too few to train on 5,000"),
        ({"sizes": [1]}, "hold none labelled"),
        ({"explainers": ["lime"]}, "lime is not among the explainers"),
        ({"size": 3}, "unknown field `size`"),
        ({"tasks": [{"name": "x"}]}, "has no data"),
        ({"tasks": [{"data": "own.jsonl", "models": ["x"]}]}, "not among the models"),
        ({"models": [{"kind": "manual"}] * 2}, "listed twice"),
        (
            {"tasks": [{"data": "own.jsonl", "prompts": {"manual": {"template": "{text}"}}}]},
            "{mask}",
        ),
    ],
)
def test_a_bad_study_is_refused_before_any_work(cli, tmp_path, study_models, settings, message):
    result = cli("study", write_study(tmp_path, study_models, **settings))
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


def test_the_presets_have_the_papers_prompts_and_sampler(tmp_path):
    rows = (f"text {n},text,{('negative', 'positive')[n % 2]}\n" for n in range(5000))
    (data := tmp_path / "train.csv").write_text("text,selected_text,sentiment\n" + "".join(rows))
    study = load_study(data=[str(data)], preset="paper")
    plans = {plan.cell.kind: plan for plan in grid.plan_cells(study)}
    assert ("captum-shapley" in study.explainers, plans["bff"].cell.task) == (True, "TSE")
    assert plans["bitfit"].prompt.label_words == {"negative": "terrible", "positive": "great"}
    assert plans["bff"].prompt.template == "This is {mask}. {text}"
    shots = plans["decoder"].split.training[:1]
    assert build_few_shot_prefix(plans["decoder"].prompt, shots).endswith(
        f"yes or no only).\nHere are some examples: Input: {shots[0].texts[0]}\nOutput: no\n"
    )


def test_with_no_arguments_the_study_is_of_the_sample():
    study = load_study()
    assert [task.data_path for task in study.tasks] == [SAMPLE_DATA_PATH]
    assert [len(plan.split.test) for plan in grid.plan_cells(study)] == [
        study.test_example_count
    ] * 3


def test_bitfit_changes_the_biases_alone(study_models):
    model = FineTunedClassifier(
        open_loader(study_models["masked"]), 2, ClozePrompt("{text} {mask}", ("a", "s")), 64
    )
    before = {name: weights.clone() for name, weights in model.network.named_parameters()}
    run_to_completion(model.train(EXAMPLES, TrainingSchedule(0.01, 2, biases_only=True), ""))
    changed = {n for n, w in model.network.named_parameters() if not torch.equal(w, before[n])}
    assert all(name.endswith("bias") for name in changed)
    assert any("LayerNorm" in name for name in changed)


def test_the_verbaliser_search_finds_words_that_tell_the_classes_apart(study_models):
    model = FineTunedClassifier(
        open_loader(study_models["masked"]), 2, ClozePrompt("{text} {mask}"), 64
    )
    the, a, s = (
        model.tokenizer.encode(f" {w}", add_special_tokens=False) for w in ("the", "a", "s")
    )
    logits = torch.zeros(4, len(model.tokenizer))
    logits[:, the], logits[::2, s], logits[1::2, a] = 9, 8, 8
    model.compute_logits = lambda _: logits
    assert verbalisers.search_verbalisers(model, EXAMPLES, 1) == [("s", "a")]


def test_the_template_beam_scores_fillings_as_whole_passes_do(study_models, monkeypatch):
    monkeypatch.setattr(templates, "_decode_span", lambda _, ids: ids)
    monkeypatch.setattr(templates, "MAX_SPAN_TOKENS", 2)
    t5, sources = open_loader(study_models["t5"]), ["one <extra_id_0> a <extra_id_1>", "two, three"]
    network = t5.load_network("AutoModelForSeq2SeqLM").requires_grad_(False)
    first, second, stop = t5.tokenizer.convert_tokens_to_ids(templates.SENTINEL_TOKENS)
    batch, scores = t5.tokenizer(sources, padding=True, return_tensors="pt"), []
    for before, after in run_to_completion(
        templates._run_beam_search(network, t5.tokenizer, sources, 5)
    ):
        labels = torch.tensor([[first, *before, second, *after, stop]] * 2)
        logprobs = network(**batch, labels=labels).logits.log_softmax(2)
        scores.append(logprobs.gather(2, labels[..., None])[:, 1:].sum().item())
    assert scores == sorted(scores, reverse=True)
    assert len(set(scores)) == 5


def test_a_model_near_chance_is_marked_and_is_never_the_best():
    def build_cell(name, right, masked):
        def build_trial(n):
            said = n % 2 if n < right else 1 - n % 2
            picks = {"ig": (said, *[masked(n)] * 10), "random": (said,) * 11}
            return ExplainerTrial("a", n % 2, ((0, 1),), (False,), {"ig": (1.0,)}, picks)

        return Cell(
            "task", name, "manual", 8, 0, ("no", "yes"), "", tuple(map(build_trial, range(40)))
        )

    results = StudyResults(
        [build_cell("good", 36, lambda _: 0), build_cell("lucky", 23, lambda n: 1 - n % 2)]
    )
    assert [row[4] for row in tables.build_results_table(results)[1::2]] == ["0.90", "0.57†"]
    assert [(row.model, measure) for row, measure in tables.find_best_rows(results)] == [
        ("good", "faithfulness")
    ]
    assert tables.NEAR_CHANCE_NOTE in tables.list_notes(results)
