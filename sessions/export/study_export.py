"""A study's figures as JSON, CSV or one self-contained page."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from voirdire.engine.core.serialization import to_named_fields
from voirdire.engine.records import Record
from voirdire.engine.study import tables
from voirdire.engine.study.results import StudyResults
from voirdire.sessions.export import html_renderer
from voirdire.sessions.export.session_export import format_csv

STUDY_EXPORT_FORMATS = ("json", "csv", "html")
ROW_COLUMNS = ("task", "model", "size", "explainer", "seeds", "examples", "f1")
CELL_KEYS = ("task", "model", "kind", "size", "seed", "prompt")
MAX_DISPLAYED_EXAMPLES = 3


def export_study(title: str, study: str, results: StudyResults, form: str) -> str:
    if form == "json":
        return json.dumps(format_study_json(title, study, results), indent=2) + "\n"
    return _format_study_csv(results) if form == "csv" else _render_study_html(title, results)


def format_study_json(title: str, study: str, results: StudyResults) -> dict[str, Any]:
    cells = [cell for seeds in results.cell_groups.values() for cell in seeds]
    return {
        "study": study,
        "title": title,
        "cells": [_select_fields(cell, CELL_KEYS) for cell in cells],
        "figures": json.loads(msgspec.json.encode(results.rows)),
        "differences": msgspec.to_builtins(results.differences),
    }


def _select_fields(record: Record, names: Sequence[str]) -> dict[str, Any]:
    fields = to_named_fields(record)
    return {name: fields[name] for name in names}


def _format_study_csv(results: StudyResults) -> str:
    parts = {"value": "", "low": "_low", "high": "_high"}
    columns = {
        f"{m}{end}": (m, part) for m in tables.METRIC_DESCRIPTIONS for part, end in parts.items()
    }
    rows = [
        _select_fields(row, (*ROW_COLUMNS, "beats_chance"))
        | {name: getattr(getattr(row, m), part, "") for name, (m, part) in columns.items()}
        for row in results.rows
    ]
    return format_csv((*ROW_COLUMNS, *columns, "beats_chance"), rows)


def _render_study_html(title: str, results: StudyResults) -> str:
    by_size = [
        (task, measure, explainer, *tables.build_size_curves(results, task, explainer, measure))
        for task in dict.fromkeys(row.task for row in results.rows)
        for measure in tables.list_metrics(results)
        for explainer in results.explainers[:-1]
    ]
    return html_renderer.render_page(
        "study.html",
        title=title,
        results=results,
        tables=tables,
        by_size=[plot for plot in by_size if plot[-1]],
        shown=MAX_DISPLAYED_EXAMPLES,
    )
