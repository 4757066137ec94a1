"""Score each method of a session against the true parents."""

from collections import Counter
from pathlib import Path

from msgspec import field

from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import ScoreEvent
from voirdire.engine.readers.files import parse_json_values, read_text, strip_gzip_suffix
from voirdire.engine.readers.table_reader import get_column_text, read_table
from voirdire.engine.records import Record

SUSPECT_COLUMNS = ("suspect", "model", "name", "fine_tuned_model", "fine_tuned", "finetuned")
PARENT_COLUMNS = ("parent", "base", "base_model", "true_parent", "truth")
NO_BASE, INCONCLUSIVE = "none", "inconclusive"


class Prediction(Record, frozen=True):
    suspect: str = field(name="suspect")
    parent: str = field(name="parent")
    predicted_base: str = field(name="pick")
    is_correct: bool = field(name="correct")
    query_count: int = field(name="queries")


class MethodEvaluation(Record, frozen=True):
    """`confusion_matrix` counts suspects by true parent, then by pick."""

    method: str = field(name="method")
    rank: int = field(name="rank")
    correct_count: int = field(name="correct")
    accuracy: float = field(name="accuracy")
    query_count: int = field(name="queries")
    confusion_matrix: dict[str, dict[str, int]] = field(name="confusion")
    predictions: list[Prediction] = field(name="pairs")


def read_ground_truth(path: Path) -> dict[str, str]:
    """Each suspect's parent, from a JSON object or from a table with a row for each."""
    is_json = strip_gzip_suffix(path).suffix.lower() == ".json"
    whole = parse_json_values(read_text(path), path) if is_json else []
    if len(whole) == 1 and isinstance(whole[0], dict):
        rows = [{"suspect": suspect, "parent": parent} for suspect, parent in whole[0].items()]
    else:
        rows = read_table(path, SUSPECT_COLUMNS + PARENT_COLUMNS)
    truth: dict[str, str] = {}
    for number, row in enumerate(rows, 1):
        place = f"{path}, row {number}"
        suspect, parent = (
            get_column_text(row, names, place).strip()
            for names in (SUSPECT_COLUMNS, PARENT_COLUMNS)
        )
        if not suspect:
            raise BadInput(f"{place} names no suspect.")
        if truth.setdefault(suspect, parent or NO_BASE) != (parent or NO_BASE):
            raise BadInput(f"{path} gives {suspect} two parents.")
    return truth


def resolve_true_parents(
    state: CaseState, truth: dict[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Each suspect's parent by its name in the lineup, and warnings about what did not fit."""
    case, parents, warnings = state.case, {}, []
    given = {entry.label: entry.parent for entry in case.suspects if entry.parent}
    for name, parent in truth.items():
        if suspect := _resolve_label(name, {entry.label: entry.model for entry in case.suspects}):
            given[suspect] = parent
    for entry in case.suspects:
        if entry.label not in given:
            warnings.append(f"{entry.label} has no true parent, and is left out.")
            continue
        parent = given[entry.label]
        parents[entry.label] = (
            _resolve_label(parent, {b.label: b.model for b in case.bases}) or NO_BASE
        )
        if parents[entry.label] == NO_BASE != parent.lower():
            warnings.append(f"{parent} is not in the lineup, so none is right for {entry.label}.")
    if not parents:
        suspects = ", ".join(state.suspect_states)
        raise BadInput(f"No true parent is given for any of this session's suspects: {suspects}.")
    return parents, warnings


def evaluate_methods(state: CaseState, parents: dict[str, str]) -> list[MethodEvaluation]:
    """Best first, by the challenge's rule: most correct, then fewest queries."""
    families = {base.label: base.release_group for base in state.case.bases}
    pairs: dict[str, list[Prediction]] = {}
    for suspect, parent in parents.items():
        dossier = state.suspect_states[suspect]
        verdict, asked = dossier.verdict, len(dossier.exchanges)
        picks = {"verdict": (verdict.base or verdict.outcome, asked)}
        picks["ranking"] = (
            verdict.ranking[0] if asked and not verdict.is_tied else INCONCLUSIVE,
            asked,
        )
        for column in state.method_infos:
            if not column.unavailable_reason:
                last, used = (
                    dossier.get_latest_score(column.method),
                    len(dossier.score_events[column.method]),
                )
                picks[column.method] = _get_prediction(last), used
        for method, (pick, used) in picks.items():
            correct = pick in (parent, families.get(parent))
            pairs.setdefault(method, []).append(Prediction(suspect, parent, pick, correct, used))
    marks = {
        method: (-sum(pair.is_correct for pair in row), sum(pair.query_count for pair in row))
        for method, row in pairs.items()
    }
    results = []
    for method, mark in sorted(marks.items(), key=lambda item: item[1]):
        row, rank = pairs[method], 1 + sum(other < mark for other in marks.values())
        confusion = {
            parent: dict(Counter(pair.predicted_base for pair in row if pair.parent == parent))
            for parent in parents.values()
        }
        results.append(
            MethodEvaluation(method, rank, -mark[0], -mark[0] / len(row), mark[1], confusion, row)
        )
    return results


def _get_prediction(last: ScoreEvent | None) -> str:
    """A tie is no answer, so it is not right even when no base is the parent."""
    return INCONCLUSIVE if not last or last.is_tied else last.predicted_base or NO_BASE


def _resolve_label(name: str, models: dict[str, str]) -> str | None:
    """The one label that `name` means, in any letter case and with or without its owner."""
    if name in models:
        return name
    endings = {
        label: [f"/{text}".lower() for text in (label, model)] for label, model in models.items()
    }
    found = [
        k for k, texts in endings.items() if any(t.endswith(f"/{name.lower()}") for t in texts)
    ]
    if len(found) > 1:
        raise BadInput(f"{name} could mean any of: {', '.join(found)}.")
    return found[0] if found else None
