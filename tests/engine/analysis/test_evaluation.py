import pytest

from voirdire.engine.analysis.evaluation import (
    evaluate_methods,
    read_ground_truth,
    resolve_true_parents,
)
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import ScoreEvent

CASE = Case(
    suspects=(ModelConfig("one"), ModelConfig("two"), ModelConfig("three", parent="none")),
    bases=(ModelConfig("owner/Ash"), ModelConfig("owner/elm")),
    methods=("bleu", "ter", "vsm"),
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", '{"one": "ash", "two": null}'),
        ("t.json", '[{"Suspect": "one", "Base": "ash"}, {"Suspect": "two", "Base": "none"}]'),
        ("t.jsonl", '{"model": "one", "parent": "ash"}\n{"model": "two", "parent": ""}'),
        ("t.csv", "\ufeffAnswers\r\nSUSPECT;Parent\r\none; ash\r\n;\r\ntwo;\r\n"),
    ],
)
def test_truth_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_ground_truth(tmp_path / name) == {"one": "ash", "two": "none"}


def test_names_are_matched_and_misfits_are_reported():
    parents, warnings = resolve_true_parents(CaseState(CASE), {"ONE": "ash", "two": "oak"})
    assert parents == {"one": "owner/Ash", "two": "none", "three": "none"}
    assert warnings == ["oak is not in the lineup, so none is right for two."]
    with pytest.raises(BadInput, match="No true parent"):
        resolve_true_parents(CaseState(Case(suspects=(ModelConfig("one"),))), {"other": "ash"})


def test_most_correct_wins_then_fewest_queries():
    def build_score_events(method, responses, *bases):
        pairs = zip(("one", "two", "three"), bases, strict=True)
        return [ScoreEvent(1, s, method, 1, (), (), base) for s, base in pairs] * responses

    ash, elm = "owner/Ash", "owner/elm"
    events = build_score_events("bleu", 1, ash, ash, ash) + build_score_events(
        "ter", 5, ash, elm, ash
    )
    state = CaseState(CASE, events + build_score_events("vsm", 2, elm, elm, None))
    results = evaluate_methods(state, {"one": ash, "two": elm, "three": "none"})[:3]
    assert [(r.method, r.correct_count, r.query_count) for r in results] == [
        ("vsm", 2, 6),
        ("ter", 2, 15),
        ("bleu", 1, 3),
    ]
    assert results[0].confusion_matrix == {ash: {elm: 1}, elm: {elm: 1}, "none": {"none": 1}}


def test_the_command_scores_the_practice_recording(cli):
    assert "verdict,cedar,none,none,True" in cli("evaluate", "practice", "--csv").out
    assert "3 of 3" in cli("evaluate", "practice").out
