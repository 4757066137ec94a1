"""Verdicts with real bases and fillers behind vLLM's protocol: served.py [SUSPECT]....

The server lists 20 tokens at each place of a prompt, as vLLM and SGLang do.
"""

import sys
import threading
from contextlib import closing

from case_builders import open_model
from finetune import GPT2, INSTRUCT, NEO, SMOL, SMOL_1, SMOL_360
from mock_server import MockServer

from voirdire.engine.models.protocol import ScoringRequest
from voirdire.sessions import api

ONE_AT_A_TIME = threading.Lock()


class Served:
    def __init__(self, name):
        self._name, self._model = name, open_model(name)

    def __call__(self, prompt):
        return f" {self._name}"  # only its scores are wanted

    def build_logprobs(self, text):
        with ONE_AT_A_TIME:
            (steps,) = self._model.score_tokens([ScoringRequest(text, 0)])
        return {
            "tokens": [text[: steps[0].start], *(text[s.start : s.end] for s in steps), "."],
            "token_logprobs": [None, *(step.logprob for step in steps), 0],
            "top_logprobs": [None, *(step.top_logprobs for step in steps), {}],
        }


if __name__ == "__main__":
    names = SMOL, SMOL_360, SMOL_1, GPT2
    with closing(MockServer(**{name: Served(name) for name in names})) as server:
        base, *fillers = (
            {"model": server.format_address("vllm", name), "name": name} for name in names
        )
        models = {"bases": [base], "fillers": fillers, "default_fillers": False}
        suspects = sys.argv[1:] or [INSTRUCT, NEO]
        result = api.run(suspects=suspects, methods=["inheritance"], logprobs=0, seed=1, **models)
    for found in result["suspects"]:
        print(f"{found['name']}: {found['verdict']} in {found['queries']}. {found['reason']}")
