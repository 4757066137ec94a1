"""What `explain` found, as JSON or as one self-contained page."""

from collections.abc import Mapping, Sequence
from typing import Any

from voirdire.engine.records import Attribution
from voirdire.sessions.export import html_renderer

# For each text, each explainer's attribution.
AttributionsByText = Sequence[Mapping[str, Attribution]]


def format_attributions_json(found: AttributionsByText) -> list[dict[str, Any]]:
    return [
        {
            "text": own.text,
            "explainer": name,
            "prediction": own.prediction,
            "target": own.target,
            "output": own.deletion_outputs[0],
            "completeness_error": own.completeness_error,
            "unexplained_from": own.covered_length
            if own.text[own.covered_length :].strip()
            else None,
            "warning": own.warning or None,
            "tokens": [
                {"text": own.text[a:b], "start": a, "end": b, "score": score, "error": error}
                for a, b, score, error in own.tokens
            ],
        }
        for row in found
        for name, own in row.items()
    ]


def render_attributions_html(model: str, found: AttributionsByText) -> str:
    return html_renderer.render_page("explanations.html", model=model, found=found)
