"""Remake the practice case's recording, and the README's screenshot of it."""

import asyncio
import gzip
import re
from contextlib import closing
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from voirdire.engine.analysis.attributions import (
    CLASSIFIER_METHODS,
    EXACT_EXPLAINER,
    list_explainers,
)
from voirdire.engine.case.presets import PRACTICE_SESSION_PATH, load_preset
from voirdire.engine.case.schema import build_case
from voirdire.engine.core.events import CandidatesReadyEvent
from voirdire.engine.core.serialization import encode_json
from voirdire.engine.records import ExplainRequest
from voirdire.engine.runner.session_runner import SessionRunner
from voirdire.sessions.storage.session_file import PRACTICE_SESSION, SessionSnapshot
from voirdire.sessions.storage.session_store import Session, SessionStore
from voirdire.tui.console.app import Console
from voirdire.tui.console.screens.replay import ReplayScreen

DEFAULT_QUERY_COUNT = 8


def list_explain_requests(state):
    """Each method's latest exchange for every base; for the quick ones, each exchange's leader."""
    for name, dossier in state.suspect_states.items():
        for method, history in dossier.score_events.items():
            for scored in history[-1:] if method in CLASSIFIER_METHODS else history:
                names = [
                    name
                    for name in list_explainers(state.get_method_info(method))
                    if name != EXACT_EXPLAINER
                ]
                bases = state.bases if scored is history[-1] else dossier.verdict.ranking[:1]
                for base, each in product(bases, names):
                    yield ExplainRequest(name, scored.number, method, base, each)


async def save_screenshot(recording):
    app = Console(lambda: ReplayScreen(recording))
    app.animation_level = "none"
    async with app.run_test(size=(132, 36)) as pilot:
        await pilot.press("V")
        await pilot.pause()
        # Rich links to a web font; the page must fetch nothing.
        image = re.sub(
            r"@font-face \{.*?\}|<!--.*?-->", "", app.export_screenshot(), flags=re.DOTALL
        )
    (Path(__file__).parents[2] / "docs/console.svg").write_text(image)


if __name__ == "__main__":
    case = build_case(load_preset(PRACTICE_SESSION), {"seed": 1})
    with closing(SessionStore()) as store, closing(Session(store, case)) as session:
        work = SessionRunner(case, session)
        work.prepare()
        work.run()
        work.enqueue_default_queries(
            DEFAULT_QUERY_COUNT, work.state.suspect_states
        )  # so that the methods have a course to show
        work.pipeline.schedule_attributions(list(list_explain_requests(work.run())))
        work.run()
        work.pipeline.schedule_faithfulness(CLASSIFIER_METHODS[0])
        work.run()
        events = [
            replace(e, user_name="") if isinstance(e, CandidatesReadyEvent) else e
            for e in session.load_events()
        ]
        recording = SessionSnapshot(
            PRACTICE_SESSION, case, events, timestamps=store.load_timestamps(session.id)
        ).strip_private_settings()
    PRACTICE_SESSION_PATH.write_bytes(gzip.compress(encode_json(recording).encode(), mtime=0))
    asyncio.run(save_screenshot(recording))
