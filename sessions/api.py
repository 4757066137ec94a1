"""The Python interface. Each function gives what the command of its name prints with --json.

Failures raise `VoirdireError`, or its subclass `BadInput`. docs/python.md has examples.
"""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from voirdire.engine.analysis import evaluation
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.loader import load_case
from voirdire.engine.core.errors import BadInput, VoirdireError
from voirdire.sessions.export import session_export
from voirdire.sessions.services import candidate_discovery, drift_report, runner
from voirdire.sessions.storage.session_file import load_snapshot
from voirdire.sessions.storage.session_store import SessionStore
lazy from voirdire.engine.explain.huggingface_model import ExplainOptions, explain_texts
lazy from voirdire.engine.study.schema import load_study
lazy from voirdire.sessions.export import attribution_export
lazy from voirdire.sessions.export.study_export import format_study_json

__all__ = [
    "BadInput",
    "VoirdireError",
    "check",
    "compare",
    "evaluate",
    "explain",
    "export",
    "resume",
    "run",
    "sessions",
    "study",
]
Json = dict[str, Any]


def _ignore_event(_: object) -> None:
    pass


def run(
    case: Path | str | None = None,
    *,
    report: runner.EventCallback = _ignore_event,
    yes: bool = False,
    **settings: Any,
) -> Json:
    """`settings` are a case file's, and the command line's such as `transcript` and `parent`.

    With no bases, `yes` accepts the lineup that the suspects' tokenizers suggest.
    """
    opened = load_case(case, **settings)
    if not (opened.case.bases or yes):
        raise BadInput("The lineup is empty: name `bases`, or accept the catalogue's with `yes`.")
    return _summarize_result(
        runner.run_case(candidate_discovery.add_suggested_candidates(opened, report), report)
    )


def check(
    case: Path | str | None = None,
    *,
    report: runner.EventCallback = _ignore_event,
    yes: bool = False,
    **settings: Any,
) -> Json:
    """It takes what `run` takes. With no bases it checks the suggested ones, whatever `yes` is."""
    opened = candidate_discovery.add_suggested_candidates(load_case(case, **settings), report)
    return session_export.format_preflight_json(*runner.check_case(opened, report))


def compare(session: Path | str, later: Path | str | None = None) -> Json:
    return drift_report.format_drift_json(drift_report.compare_sessions(session, later))


def resume(session: str, *, report: runner.EventCallback = _ignore_event, **allowed: Any) -> Json:
    """`allowed` may have `key_env`, `send_files`, `address` and `secrets_from`."""
    return _summarize_result(runner.resume_session(session, report, **allowed))


def sessions() -> list[Json]:
    with closing(SessionStore()) as store:
        return store.list_sessions()


def export(session: Path | str, format: str = "json", redact: bool = False) -> str:
    """The text that the command writes."""
    return session_export.export_session(load_snapshot(session), format, redact)


def evaluate(session: Path | str, truth: Path | str | None = None) -> Json:
    recording = load_snapshot(session)
    state = CaseState(recording.case, recording.events)
    parents, _ = evaluation.resolve_true_parents(
        state, evaluation.read_ground_truth(Path(truth)) if truth else {}
    )
    return session_export.format_evaluation_json(
        recording.session_id, evaluation.evaluate_methods(state, parents)
    )


def explain(
    model: Path | str,
    text: str | Sequence[str],
    explainer: str | Sequence[str] = "shapley",
    *,
    device: str = "auto",
    **question: Any,
) -> Any:
    """`question` may have `unit`, `template`, `labels`, `target` and `token`.

    Given a list of texts or of explainers, it gives a list.
    """
    texts, names = ([own] if isinstance(own, str) else own for own in (text, explainer))
    questions = [ExplainOptions(own, **question) for own in texts]
    rows = attribution_export.format_attributions_json(
        explain_texts(str(model), questions, names, device, _ignore_event)
    )
    return rows[0] if isinstance(text, str) and isinstance(explainer, str) else rows


def study(
    file: Path | str | None = None,
    *,
    data: Sequence[Path | str] = (),
    preset: str = "",
    report: runner.EventCallback = _ignore_event,
) -> Json:
    settings = load_study(Path(file) if file else None, list(map(str, data)), preset)
    return format_study_json(settings.title, *runner.run_study(settings, report))


def _summarize_result(finished: runner.RunResult) -> Json:
    finished.raise_for_failures()
    return session_export.format_session_json(finished.session_id, finished.state)
