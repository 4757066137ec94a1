"""The command line's grammar."""

import argparse
from pathlib import Path
from typing import Any, get_args
lazy from importlib.metadata import version

from voirdire.engine.analysis.attributions import CLASSIFIER_METHODS
from voirdire.engine.case.presets import PRESET_NAMES
from voirdire.engine.case.schema import ROLES, Precision
from voirdire.engine.core.registry import EXPLAINERS
from voirdire.sessions.export.session_export import EXPORT_FORMATS

PERMISSION_OPTIONS = ("key_env", "send_files", "trust_model_code")
RESUME_OPTIONS = (*PERMISSION_OPTIONS, "address", "secrets_from")
CASE_OPTIONS = (
    *(*ROLES, *PERMISSION_OPTIONS, "preset", "transcript", "rate", "parent", "probes"),
    *("methods", "queries", "sample", "budget", "max_tokens", "temperature", "top_k", "seed"),
    *("device", "memory_gb", "precision", "logprobs", "encoder", "recipe"),
)


class _VersionAction(argparse.Action):
    """Looks the version up only when it is asked for, which keeps start-up fast."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"voirdire {version('voirdire')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="voirdire",
        description="Tell which base model a black-box language model was fine-tuned from. "
        "With no command, open the console.",
    )
    top.add_argument("--version", action=_VersionAction, nargs=0, help="print the version")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def add_command(name: str, summary: str, *options: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for add in options:
            add(sub)
        return sub

    as_run = _add_case_options, _add_parent_option, _add_suspect_options, _add_permission_options
    add_command("console", "open the console on a case, or on the practice one", *as_run)
    run = add_command(
        "run", "interrogate without the console", *as_run, _add_json_option, _add_expect_option
    )
    run.add_argument("--yes", action="store_true", help="with no base, accept the offered lineup")
    add_command(
        "check",
        "say in seconds what a run could show, and what it would cost",
        *as_run,
        _add_json_option,
    )
    add_command(
        "prepare",
        "do all the work that needs no suspect",
        _add_case_options,
        _add_parent_option,
        _add_permission_options,
    )
    resume = add_command(
        "resume",
        "finish a session that was cut off",
        _add_resume_options,
        _add_permission_options,
        _add_json_option,
        _add_expect_option,
    )
    resume.add_argument("--console", action="store_true", help="go on in the console")
    evaluate = add_command(
        "evaluate",
        "score each method against the true parents",
        _add_session_argument,
        _add_json_option,
    )
    evaluate.add_argument("--truth", type=Path, metavar="FILE", help="default: the case's parents")
    evaluate.add_argument("--csv", action="store_true", help="print the pairs as CSV")
    summary = "cross-validate the classifiers on the bases' responses"
    crossvalidate = add_command(
        "crossvalidate", summary, _add_case_options, _add_permission_options, _add_json_option
    )
    crossvalidate.add_argument("--folds", type=int, default=10, metavar="N", help="default 10")
    add_command(
        "explain",
        "colour the tokens behind any model's decision on a text",
        _add_explain_options,
        _add_json_option,
    )
    summary = "see which explainer to believe on a session's classifier"
    audit = add_command(
        "faithfulness", summary, _add_resume_options, _add_permission_options, _add_json_option
    )
    audit.add_argument("--method", choices=CLASSIFIER_METHODS, default=CLASSIFIER_METHODS[0])
    add_command(
        "study",
        "measure how plausible and faithful the explainers are",
        _add_study_options,
        _add_json_option,
    )
    add_command("sessions", "list the stored sessions", _add_json_option)
    add_command(
        "replay",
        "open a session in the console; `practice` is the shipped one",
        _add_session_argument,
    )
    export = add_command("export", "write a session to standard output", _add_session_argument)
    export.add_argument("--format", choices=EXPORT_FORMATS, default="json")
    export.add_argument(
        "--redact", action="store_true", help="leave out secret queries, paths and the login name"
    )
    compare = add_command(
        "compare",
        "see whether a suspect changed between two sessions",
        _add_session_argument,
        _add_json_option,
    )
    meaning = "if left out, SESSION is compared with the last one before it on each suspect"
    compare.add_argument("later", nargs="?", metavar="LATER", help=meaning)
    compare.add_argument(
        "--fail-on-change", action="store_true", help="exit 3 if one changed, 4 if undecided"
    )
    summary = "work a session's verdicts out again from its exchanges, with no query"
    verify = add_command(
        "verify", summary, _add_resume_options, _add_permission_options, _add_json_option
    )
    meaning = "allow requests to the served bases and fillers that a session file names"
    verify.add_argument("--contact-servers", action="store_true", help=meaning)
    add_command(
        "catalogue",
        "list the open models that voirdire knows, or add one",
        _add_catalogue_options,
        _add_json_option,
    )
    completion = add_command(
        "completion", "print a script that completes these commands in a shell"
    )
    completion.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    add_command("locate", "show where settings, sessions and caches are")
    return top


def _add_case_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("case", nargs="?", type=Path, metavar="CASE.toml", help="a case file; options override it")
    add("--base", dest="bases", action="append", metavar="MODEL", help="a candidate parent")
    add("--filler", dest="fillers", action="append", metavar="MODEL", help="one more filler")
    add("--preset", metavar="NAME", help=f"start from a shipped case: {', '.join(PRESET_NAMES)}")
    add("--methods", type=_parse_name_list, metavar="a,b", help="default: all of them")
    add(
        "--queries",
        action="append",
        type=_to_absolute_path,
        metavar="FILE",
        help="ask these, not the bank",
    )
    add("--sample", type=int, metavar="K", help="draw K queries from each query file")
    add("--budget", type=int, metavar="N", help="most queries to each suspect (default 90)")
    add("--max-tokens", type=int, metavar="N", help="longest response (default: chosen)")
    add(
        "--seed", type=int, metavar="N", help="make the run repeatable, and its queries foreseeable"
    )
    add("--encoder", metavar="MODEL", help="the encoder under the classifier methods")
    add("--recipe", choices=("quick", "paper", "prompt"), help="how to train them (default quick)")
    add("--rate", type=float, metavar="N", help="most requests a second to each endpoint")
    add("--device", metavar="D", help="auto (the default), cpu, cuda or mps")
    add("--memory-gb", type=float, metavar="N", help="memory for loaded weights")
    add("--precision", choices=get_args(Precision), help="of local models (default auto)")


def _add_parent_option(sub: argparse.ArgumentParser) -> None:
    meaning = "what the only base was tuned from; none if it was trained from scratch"
    sub.add_argument("--parent", metavar="MODEL|none", help=meaning)


def _add_suspect_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("--suspect", dest="suspects", action="append", metavar="MODEL", help="a model in question")
    add("--transcript", type=Path, metavar="FILE", help="score recorded exchanges instead")
    add("--temperature", type=float, metavar="T", help="ask suspects for this (default: chosen)")
    add("--logprobs", type=int, metavar="K", help="most log-probabilities a token (default 20)")
    add("--top-k", type=int, metavar="K", help="when sampling, keep the K likeliest tokens")
    add("--probes", type=int, metavar="N", help="fixed queries for `compare` (default 3)")


def _add_explain_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("--model", required=True, help="a classifier, a masked model or a decoder")
    texts = sub.add_mutually_exclusive_group(required=True)
    texts.add_argument("--text")
    texts.add_argument("--texts", type=Path, metavar="FILE", help="a table, or one to a line")
    known = ", ".join(EXPLAINERS.built_in)
    add(
        "--explainer",
        type=_parse_name_list,
        action="extend",
        metavar="a,b",
        help=f"{known}; default shapley",
    )
    add("--format", choices=("json", "html"), help="default: coloured text")
    add("--unit", choices=("word", "token"), default="token")
    add("--template", default="", help="holds {text} and, for a masked model, {mask}")
    add("--labels", default="", metavar="a,b", help="the words that stand for the classes")
    add("--target", default="", help="the class or word to explain (default: the prediction)")
    add("--token", type=int, default=0, metavar="N", help="explain a decoder's Nth new token")
    add("--device", default="auto", metavar="D", help="auto (the default), cpu, cuda or mps")


def _add_study_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("study", nargs="?", type=Path, metavar="STUDY.toml", help="default: a small study")
    add("--data", action="append", default=[], metavar="FILE", help="TSE, e-SNLI or your own")
    add("--preset", default="", metavar="NAME", help="a shipped grid: paper or small")
    add("--format", choices=("json", "csv", "html"), help="default: tables")
    add("--console", action="store_true", help="run it in the console")


def _add_catalogue_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("words", nargs="*", metavar="WORD", help="list only the models that hold these")
    add("--add", metavar="MODEL", help="a Hub id, a folder or a GGUF file")
    add("--parent", default="", metavar="MODEL", help="what it was tuned from, or none")
    add("--family", default="", metavar="NAME", help="default: its parent's, or a new one")


def _add_resume_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("session", metavar="SESSION", help="its id, the start of it, or latest")
    meaning = "an endpoint whose address holds a secret, which the session did not store"
    sub.add_argument("--address", action="append", default=[], metavar="MODEL", help=meaning)
    meaning = "the case file, if a custom request in it holds a secret"
    sub.add_argument("--secrets-from", type=Path, metavar="CASE.toml", help=meaning)


def _add_permission_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("--key-env", action="append", default=[], metavar="VARIABLE", help="where the key is")
    add("--send-files", action="store_true", help="let the case's files go to its servers")
    add("--trust-model-code", action="store_true", help="run code that comes with a model")


def _add_session_argument(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "session", metavar="SESSION", help="its id, the start of it, latest, or a session file"
    )


def _add_expect_option(sub: argparse.ArgumentParser) -> None:
    meaning = "or `none`: exit 3 if a verdict is another, and 4 if one is inconclusive"
    sub.add_argument("--expect", metavar="BASE", help=meaning)


def _add_json_option(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--json", action="store_true", help="print JSON")


def _parse_name_list(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",") if name.strip()]


def _to_absolute_path(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def select_options(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: v for name in names if (v := getattr(options, name, None)) is not None}
