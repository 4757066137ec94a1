"""The `voirdire` command. Heavy imports are lazy, so that no command waits for torch in vain."""

import io
import json
import os
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import msgspec
lazy import shtab
lazy from huggingface_hub.constants import HF_HUB_CACHE
lazy from textual.screen import Screen

from voirdire.engine.analysis import evaluation
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.loader import LoadedCase, load_case, load_resume_credentials
from voirdire.engine.case.schema import Case
from voirdire.engine.core.error_log import log_exception
from voirdire.engine.core.errors import (
    BadInput,
    ExpectationFailedError,
    UndecidedError,
    VoirdireError,
)
from voirdire.engine.core.events import Event
from voirdire.engine.core.paths import get_cache_directory, get_data_directory, get_database_path
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.sessions.export import session_export
from voirdire.sessions.services import candidate_discovery, drift_report
from voirdire.sessions.storage.session_file import load_snapshot
from voirdire.tui.cli import arguments, output
from voirdire.tui.cli.arguments import CASE_OPTIONS, RESUME_OPTIONS, select_options
from voirdire.tui.formatting import build_short_names, format_drift_report, format_endpoint_lines
lazy from voirdire.engine.candidates.candidate_set import CandidateSet
lazy from voirdire.engine.case.queries import read_texts
lazy from voirdire.engine.core.progress import run_to_completion
lazy from voirdire.engine.explain.faithfulness_summary import FaithfulnessSummary
lazy from voirdire.engine.explain.huggingface_model import ExplainOptions, explain_texts
lazy from voirdire.engine.methods.cross_validation import run_cross_validation
lazy from voirdire.engine.models.catalogue.editor import add_model
lazy from voirdire.engine.models.catalogue.entries import get_user_catalogue_path, search_catalogue
lazy from voirdire.engine.models.factory import ModelFactory
lazy from voirdire.engine.models.local.model_cache import ModelCache
lazy from voirdire.engine.runner.evidence_runner import EvidenceRunner
lazy from voirdire.engine.runner.method_runner import MethodRunner
lazy from voirdire.engine.runner.preflight import run_preflight
lazy from voirdire.engine.study.schema import SAMPLE_DATA_PATH, SAMPLE_NOTICE, load_study
lazy from voirdire.sessions.export import attribution_export
lazy from voirdire.sessions.export.study_export import export_study
lazy from voirdire.sessions.services.runner import (
    RunResult,
    check_case,
    resume_session,
    run_case,
    run_study,
)
lazy from voirdire.sessions.services.verification import format_verification_json, verify_snapshot
lazy from voirdire.sessions.storage.session_store import Session, SessionStore, store_events
lazy from voirdire.tui.console.app import Console
lazy from voirdire.tui.console.screens.home import HomeScreen
lazy from voirdire.tui.console.screens.live import LiveScreen
lazy from voirdire.tui.console.screens.replay import ReplayScreen
lazy from voirdire.tui.console.screens.study import StudyScreen

MAX_LISTED_DIFFERENCES = 10


def run_cli(argv: list[str] | None = None) -> int:
    options = arguments.build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if not sys.stdout:
            raise BrokenPipeError
        handler = COMMAND_HANDLERS[options.command] if options.command else open_home_screen
        handler(options)
        sys.stdout.flush()
    except BrokenPipeError:
        output.print_stderr("voirdire: standard output was closed before all was written.")
        return 1
    except Exception as error:
        if os.environ.get("VOIRDIRE_DEBUG"):
            raise
        output.print_stderr(f"voirdire: {log_exception(error)}")
        return error.exit_status if isinstance(error, VoirdireError) else 1
    return 0


def open_home_screen(_: Namespace) -> None:
    _run_console(HomeScreen)


def handle_console(options: Namespace) -> None:
    if not any(select_options(options, "case", "preset", "bases", "suspects", "transcript")):
        options.preset = "practice"
    case, access, exchanges = _load_case_from_options(options)
    session = ""
    if exchanges:
        session = store_events(case, exchanges)
    _open_live_screen(case, access, session, exchanges)


def handle_run(options: Namespace) -> None:
    named = _load_case_from_options(options)
    opened = candidate_discovery.add_suggested_candidates(named, output.ProgressPrinter())
    _resolve_expected_bases(options.expect, opened.case)
    if not (named.case.bases or options.yes):
        output.print_stderr(*check_case(opened, lambda _: None)[1].lines)
        if not output.prompt_confirmation(f"Go on with these {len(opened.case.bases)} bases?"):
            raise BadInput("The lineup is empty. Accept that one with --yes, or name a --base.")
    _report_result(run_case(opened, output.ProgressPrinter()), options)


def handle_check(options: Namespace) -> None:
    opened = candidate_discovery.add_suggested_candidates(
        _load_case_from_options(options), output.ProgressPrinter()
    )
    state, found = check_case(opened, lambda _: None)
    if options.json:
        _print_json(session_export.format_preflight_json(state, found))
    else:
        print(
            *map(escape_control_characters, (*format_endpoint_lines(state), *found.lines)), sep="\n"
        )
    if silent := [
        name for name, d in state.suspect_states.items() if d.last_error and not d.capabilities
    ]:
        raise VoirdireError(f"{silent[0]}: {state.suspect_states[silent[0]].last_error}")


def handle_resume(options: Namespace) -> None:
    allowed = select_options(options, *RESUME_OPTIONS)
    if not options.console:
        with closing(SessionStore()) as store:
            _resolve_expected_bases(
                options.expect, store.load_case(store.resolve_session_id(options.session))
            )
        finished = resume_session(options.session, output.ProgressPrinter(), **allowed)
        return _report_result(finished, options)
    with (
        closing(SessionStore()) as store,
        closing(Session.resume(store, options.session)) as session,
    ):
        events = session.load_events()
    _open_live_screen(
        session.case, load_resume_credentials(session.case, **allowed), session.id, events
    )


def _load_case_from_options(options: Namespace) -> LoadedCase:
    return load_case(options.case, **select_options(options, *CASE_OPTIONS))


def _run_console(screen: Callable[[], Screen[None]]) -> None:
    app = Console(screen)
    # However it is told to stop, the terminal must be put back first.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    threading.Thread(target=_exit_on_terminal_close, daemon=True).start()
    with suppress(KeyboardInterrupt):
        app.run()
    if app.fatal_error:
        raise app.fatal_error


def _exit_on_terminal_close() -> None:
    """No signal need come when a terminal closes, and the console would spin on its dead input."""
    if os.isatty(0):
        while os.isatty(0):
            time.sleep(1)
        os._exit(1)


def _open_live_screen(
    case: Case, access: Credentials, session: str, events: Sequence[Event]
) -> None:
    _run_console(lambda: LiveScreen(case, access, session, events))


def _resolve_expected_bases(name: str | None, case: Case) -> set[str | None]:
    """What a verdict's base may be, for `--expect`."""
    if name is None or name.lower() == "none":
        return {None}
    short = build_short_names(base.label for base in case.bases)
    named = [
        base
        for base in case.bases
        if name.lower()
        in map(str.lower, (base.label, base.model, short[base.label], base.release_group))
    ]
    if not (name and named):
        raise BadInput(f"--expect takes none or a base of the lineup: {', '.join(short)}.")
    return {*(base.label, base.release_group) for base in named}


def _report_result(finished: RunResult, options: Namespace) -> None:
    if options.json:
        _print_json(session_export.format_session_json(finished.session_id, finished.state))
    else:
        output.print_results(finished.session_id, finished.state)
    finished.raise_for_failures()
    allowed = _resolve_expected_bases(options.expect, finished.state.case)
    verdicts = {name: dossier.verdict for name, dossier in finished.state.suspect_states.items()}
    undecided = [name for name, verdict in verdicts.items() if verdict.outcome == "inconclusive"]
    wrong = [n for n, v in verdicts.items() if n not in undecided and v.base not in allowed]
    if options.expect and wrong:
        first, more = verdicts[wrong[0]], f", and {len(wrong) - 1} more differ" * (len(wrong) > 1)
        outcome = f"matches {first.base}" if first.base else f"is {first.outcome}"
        raise ExpectationFailedError(
            f"{options.expect} was expected, but {wrong[0]} {outcome}{more}."
        )
    if options.expect and undecided:
        raise UndecidedError(
            f"{options.expect} was expected, but the verdict on {', '.join(undecided)} is "
            "inconclusive."
        )


@contextmanager
def _open_candidates(options: Namespace) -> Iterator[tuple[CandidateSet, EvidenceRunner]]:
    case, access, _ = _load_case_from_options(options)
    if not case.bases:
        raise BadInput("The lineup is empty: name at least one base with --base.")
    with closing(
        ModelFactory(ModelCache.from_case(case), access, output.ProgressPrinter())
    ) as factory:
        weigher = EvidenceRunner(lineup := CandidateSet(case, factory))
        output.print_stderr(*run_preflight(lineup, weigher).lines)
        yield lineup, weigher


def handle_prepare(options: Namespace) -> None:
    with _open_candidates(options) as (lineup, weigher):
        notes = [*kind.prepare().notes for kind in weigher.decisive_tests]
        scorer = MethodRunner(lineup, output.ProgressPrinter())
        if scorer.methods:
            lineup.collect_documents(lineup.prepared_prompts)
            count = len(lineup.prepared_prompts)
            notes.insert(
                0,
                f"Each base has answered {count} queries, "
                f"of diversity {lineup.query_diversity:.1f}.",
            )
        while scorer.run_training_step():
            pass
        for line in (*notes, *weigher.list_match_blockers()):
            print(escape_control_characters(line))


def handle_evaluate(options: Namespace) -> None:
    recording = load_snapshot(options.session)
    state = CaseState(recording.case, recording.events)
    truth = evaluation.read_ground_truth(options.truth) if options.truth else {}
    parents, warnings = evaluation.resolve_true_parents(state, truth)
    output.print_stderr(*warnings)
    results = evaluation.evaluate_methods(state, parents)
    if options.csv:
        _print_document(session_export.format_predictions_csv(results))
    elif options.json:
        _print_json(session_export.format_evaluation_json(recording.session_id, results))
    else:
        output.print_evaluation(results)


def handle_crossvalidate(options: Namespace) -> None:
    options.methods = options.methods or ["multiclass", "one-vs-all"]
    with _open_candidates(options) as (lineup, _):
        accuracies = run_to_completion(
            run_cross_validation(lineup, options.folds), output.ProgressPrinter()
        )
    chance = 1 / len(lineup.bases)
    if options.json:
        _print_json({"chance": chance, "folds": accuracies})
    else:
        output.print_folds(accuracies, chance)


def handle_explain(options: Namespace) -> None:
    labels = tuple(filter(None, map(str.strip, options.labels.split(","))))
    settings = select_options(options, "unit", "template", "target", "token")
    texts = read_texts(options.texts) if options.texts else [options.text]
    questions = [ExplainOptions(text, labels=labels, **settings) for text in texts]
    names = ["shapley"] if options.explainer is None else list(dict.fromkeys(options.explainer))
    found = explain_texts(options.model, questions, names, options.device, output.ProgressPrinter())
    if options.json or options.format == "json":
        rows = attribution_export.format_attributions_json(found)
        _print_json(rows if options.texts or len(names) > 1 else rows[0])
    elif options.format:
        _print_document(attribution_export.render_attributions_html(options.model, found))
    else:
        output.print_attributions(found)


def handle_faithfulness(options: Namespace) -> None:
    allowed = select_options(options, *RESUME_OPTIONS)
    state = resume_session(
        options.session, output.ProgressPrinter(), options.method, **allowed
    ).state
    audit = FaithfulnessSummary(state.faithfulness_events[options.method].trials)
    if options.json:
        _print_json({"faithfulness": msgspec.to_builtins(audit.areas), "curves": audit.curves})
    else:
        output.print_faithfulness(audit)


def handle_study(options: Namespace) -> None:
    settings = load_study(options.study, options.data, options.preset)
    if options.console:
        return _run_console(lambda: StudyScreen(settings))
    name, results = run_study(settings, output.ProgressPrinter())
    if form := "json" if options.json else options.format:
        _print_document(export_study(settings.title, name, results, form))
    else:
        output.print_study(results)
    if settings.tasks[0].data_path == SAMPLE_DATA_PATH:
        output.print_stderr(f"{SAMPLE_NOTICE} Name the file with --data.")


def handle_sessions(options: Namespace) -> None:
    with closing(SessionStore()) as store:
        listing = store.list_sessions()
    if options.json:
        _print_json(listing)
    else:
        output.print_sessions(listing)


def handle_replay(options: Namespace) -> None:
    recording = load_snapshot(options.session)
    _run_console(lambda: ReplayScreen(recording))


def handle_export(options: Namespace) -> None:
    _print_document(
        session_export.export_session(
            load_snapshot(options.session), options.format, options.redact
        )
    )


def handle_compare(options: Namespace) -> None:
    compared = drift_report.compare_sessions(options.session, options.later)
    if options.json:
        _print_json(drift_report.format_drift_json(compared))
    else:
        print(*map(escape_control_characters, format_drift_report(compared)), sep="\n")
    if not options.fail_on_change:
        return
    if changed := [name for _, name, found in compared if found.changed]:
        raise ExpectationFailedError(f"{', '.join(changed)} has changed.")
    if undecided := [name for _, name, found in compared if found.changed is None]:
        raise UndecidedError(f"It is undecided whether {', '.join(undecided)} has changed.")


def handle_verify(options: Namespace) -> None:
    recording = load_snapshot(options.session)
    permissions = select_options(options, *RESUME_OPTIONS, "contact_servers")
    result = verify_snapshot(recording, output.ProgressPrinter(), **permissions)
    if options.json:
        _print_json(format_verification_json(recording.session_id, result))
    elif result.state:
        output.print_results(recording.session_id, result.state)
        output.print_base_sources(recording.case)
    if result.differences:
        output.print_stderr(*result.unverifiable, *result.differences[:MAX_LISTED_DIFFERENCES])
        raise ExpectationFailedError(
            f"The session is not as it is recomputed here. Differences: {len(result.differences)}."
        )
    if result.unverifiable:
        raise UndecidedError(f"The session is not verified. {' '.join(result.unverifiable)}")
    output.print_stderr("Every verdict is as it was stored, with its figures, names and hashes.")


def handle_catalogue(options: Namespace) -> None:
    if options.add:
        models = [add_model(options.add, options.parent, options.family, output.ProgressPrinter())]
        output.print_stderr(f"Added to {get_user_catalogue_path()}.")
    elif options.parent or options.family:
        raise BadInput("--parent and --family describe the model that --add names.")
    else:
        models = search_catalogue(options.words)
    if options.json:
        _print_json(list(map(session_export.format_catalogue_entry_json, models)))
    else:
        output.print_catalogue(models)


def handle_completion(options: Namespace) -> None:
    print(shtab.complete(arguments.build_parser(), options.shell))


def handle_locate(_: Namespace) -> None:
    print(f"settings  {get_data_directory()}")
    print(f"sessions  {get_database_path()}")
    print(f"catalogue {get_user_catalogue_path()}")
    print(f"cache     {get_cache_directory()}")
    print(f"weights   {HF_HUB_CACHE}")


def _print_document(text: str) -> None:
    if sys.stdout.isatty():
        print(escape_control_characters(text.replace("\r\n", "\n"), keep_newlines=True), end="")
    else:
        sys.stdout.buffer.write(text.encode())


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


COMMAND_HANDLERS = {
    "console": handle_console,
    "run": handle_run,
    "resume": handle_resume,
    "prepare": handle_prepare,
    "evaluate": handle_evaluate,
    "crossvalidate": handle_crossvalidate,
    "explain": handle_explain,
    "faithfulness": handle_faithfulness,
    "study": handle_study,
    "check": handle_check,
    "sessions": handle_sessions,
    "replay": handle_replay,
    "export": handle_export,
    "compare": handle_compare,
    "verify": handle_verify,
    "catalogue": handle_catalogue,
    "completion": handle_completion,
    "locate": handle_locate,
}
