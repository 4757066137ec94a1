"""A session in each form that it leaves in."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from voirdire.engine.analysis.evaluation import MethodEvaluation
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import Exchange
from voirdire.engine.core.sanitization import replace_surrogates
from voirdire.engine.core.serialization import encode_json, to_named_fields
from voirdire.engine.records import Record
from voirdire.sessions.export.redaction import redact_snapshot
from voirdire.sessions.storage.session_file import SessionSnapshot
lazy from voirdire.engine.models.catalogue.entries import CatalogueEntry
lazy from voirdire.engine.runner.preflight import PreflightReport
lazy from voirdire.sessions.export.report import render_report

EXPORT_FORMATS = ("json", "csv", "html", "session")
CSV_COLUMNS = ("model", "role", "prompt", "response", "number", "kind")
PREDICTION_COLUMNS = ("method", "suspect", "parent", "pick", "correct", "queries")


def export_session(recording: SessionSnapshot, form: str, redact: bool = False) -> str:
    original, recording = recording, redact_snapshot(recording) if redact else recording
    match form:
        case "html":
            return render_report(
                recording, export_session(recording, "session"), original.case.suspects
            )
        case "session":
            return encode_json(recording.strip_private_settings()) + "\n"
        case "csv":
            return format_csv(CSV_COLUMNS, _list_exchange_rows(recording))
        case "json":
            whole = format_session_json(
                recording.session_id, CaseState(recording.case, recording.events)
            )
            whole |= {when: recording.timestamps.get(when) for when in ("started", "finished")}
            whole |= {
                "imported": recording.is_imported,
                "exchanges": _list_exchange_rows(recording),
            }
            return json.dumps(whole, indent=2) + "\n"
    raise BadInput(f"The formats are: {', '.join(EXPORT_FORMATS)}.")


def write_new_file(path: Path, forms: Sequence[str], document: Callable[[str], str]) -> None:
    """Write the document in the form that the file's ending names. No file is overwritten."""
    if (form := path.suffix.lower()[1:]) not in forms:
        raise BadInput(f"The file's name must end in one of: {', '.join(forms)}.")
    content = document(form).encode()
    with path.open("xb") as file:
        file.write(content)


def format_session_json(session: str, state: CaseState) -> dict[str, Any]:
    """What `run --json` prints."""
    prepared = state.ready_event
    return {
        "session": session,
        "suspects": [_format_suspect_json(state, name) for name in state.suspect_states],
        "diversity": prepared.query_diversity if prepared else None,
        "bases": msgspec.to_builtins(list(prepared.base_identities) if prepared else []),
        "fillers": msgspec.to_builtins(list(prepared.reference_identities) if prepared else []),
        "warnings": list(prepared.warnings) if prepared else [],
    }


def format_preflight_json(state: CaseState, found: PreflightReport) -> dict[str, Any]:
    """What `check --json` prints."""
    suspects = [
        {
            "name": name,
            "reach": None
            if dossier.last_error and not dossier.capabilities
            else found.strongest_possible_verdict,
            "route": to_named_fields(dossier.capabilities) if dossier.capabilities else None,
            "tokenizer": dossier.tokenizer,
            "queries": 0 if state.case.is_offline else dossier.budget_used,
            "failure": dossier.last_error,
        }
        for name, dossier in state.suspect_states.items()
    ]
    whole = {
        "reach": found.strongest_possible_verdict,
        "obstacles": found.blocking_reasons,
        "cost": to_named_fields(found.cost),
        "bases": state.bases,
        "undeclared_bases": found.undeclared_bases,
    }
    return dict(json.loads(encode_json(whole | {"suspects": suspects})))


def format_catalogue_entry_json(known: CatalogueEntry) -> dict[str, Any]:
    family = known.family
    facts = {"family": family.name, "tokenizer": family.tokenizer, "gated": family.is_gated}
    return {
        "id": known.id,
        "parameters": round(known.parameter_count),
        "parent": known.parent or None,
    } | facts


def format_evaluation_json(session: str, results: list[MethodEvaluation]) -> dict[str, Any]:
    return {"session": session, "methods": msgspec.to_builtins(results)}


def format_predictions_csv(results: list[MethodEvaluation]) -> str:
    rows = [{"method": r.method} | to_named_fields(pair) for r in results for pair in r.predictions]
    return format_csv(PREDICTION_COLUMNS, rows)


def format_csv(columns: tuple[str, ...], rows: list[dict[str, Any]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(columns)
    writer.writerows([_escape_csv_formula(str(row[column])) for column in columns] for row in rows)
    return output.getvalue()


def _escape_csv_formula(cell: str) -> str:
    """Spreadsheets run a cell that starts with one of these, unless an apostrophe comes first."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r", "'"))
    return replace_surrogates(f"'{cell}" if risky else cell)


def _format_suspect_json(state: CaseState, name: str) -> dict[str, Any]:
    dossier = state.suspect_states[name]
    methods = {}
    for column in state.method_infos:
        latest = dossier.get_latest_score(column.method)
        methods[column.method] = {
            "pick": latest.predicted_base if latest else None,
            "scores": dict(zip(state.bases, latest.aggregate_scores, strict=True))
            if latest
            else {},
            "responses": len(dossier.score_events[column.method]),
        } | ({"unavailable": column.unavailable_reason} if column.unavailable_reason else {})
        methods[column.method] |= {"sample": column.sample_size} if column.sample_size else {}
    verdict = dossier.verdict
    return {
        "name": name,
        "verdict": verdict.outcome,
        "base": verdict.base,
        "reason": verdict.reason,
        "evidence": verdict.e_value,
        "tokenizer": verdict.tokenizer,
        "family": verdict.family,
        "ranking": list(verdict.ranking),
        "steadiness": dict(zip(verdict.ranking, verdict.bootstrap_win_rates, strict=False)),
        "queries": len(dossier.exchanges),
        "spent": dossier.budget_used,
        "tokens": dossier.token_count,
        "route": _to_json_objects([dossier.capabilities])[0] if dossier.capabilities else None,
        "methods": methods,
        "findings": {
            name: _to_json_objects(w.findings) for name, w in dossier.evidence_events.items()
        },
    }


def _to_json_objects(records: Sequence[Record]) -> Any:
    """With the fields that are at their default too."""
    return json.loads(encode_json(list(map(to_named_fields, records))))


def _list_exchange_rows(recording: SessionSnapshot) -> list[dict[str, Any]]:
    return [
        {
            "number": event.number,
            "time": recording.timestamps.get(str(event.number)),
            "model": event.model,
            "role": event.role,
            "kind": event.query.kind,
            "mode": event.query.mode,
            "context": event.query.context,
            "prompt": event.query.prompt,
            "response": event.response.text,
            "finish": event.response.finish,
            "reasoning": event.response.reasoning,
            "withheld": event.response.withheld,
            "served_model": event.response.model,
            "served_by": event.response.served_by,
            "uncontrolled": event.response.uncontrolled,
            "reply": event.response.reply,
        }
        for event in recording.events
        if isinstance(event, Exchange)
    ]
