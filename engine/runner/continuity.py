"""Keep a resumed session from pooling the responses of two models behind one address."""

from voirdire.engine.analysis.drift import has_failed_repeat, measure_logprob_distance
from voirdire.engine.analysis.response_filter import ResponseFilter
from voirdire.engine.analysis.state import SuspectState
from voirdire.engine.evidence.fixed_probes import build_repeat_query, list_repeatable_answers
from voirdire.engine.evidence.protocol import History
from voirdire.engine.records import Answer, Query, Response

# `Query.source` of the check that a resumed session sends first.
RESUME_SOURCE = "resume"
# Stricter than the threshold of `compare`: a false alarm here costs only queries.
MAX_LOGPROB_DISTANCE = 0.05
RESTART_NOTICE = (
    "Only the responses since the session was resumed count, because the endpoint could not be "
    "confirmed to serve the same model as before."
)


class CurrentResponseFilter(ResponseFilter):
    """The usable responses whose exchange number is at least `first_number`."""

    def __init__(self, dossier: SuspectState, first_number: int = 0) -> None:
        super().__init__(dossier)
        self.first_number = first_number

    def process_new_exchanges(self) -> bool:
        has_shrunk = super().process_new_exchanges()
        if self.first_number:
            self.usable_exchanges = [
                e for e in self.usable_exchanges if e.number >= self.first_number
            ]
        return has_shrunk


def select_reference_answer(
    dossier: SuspectState, history: History, is_sampled: bool
) -> Answer | None:
    """Return the stored answer that best identifies the model, or None if none is reproducible."""
    answers = list_repeatable_answers(history.answers)
    if is_sampled or has_failed_repeat(dossier):
        answers = [answer for answer in answers if answer.response.logprobs]
    return max(
        answers,
        key=lambda answer: (len(answer.response.logprobs), len(answer.response.text)),
        default=None,
    )


def build_resume_check(reference: Answer) -> Query:
    return build_repeat_query(reference, RESUME_SOURCE, "tests whether the model is unchanged")


def is_same_model(stored: Response, repeated: Response) -> bool:
    """Return whether two responses to one query agree, by log-probabilities if both have them."""
    if stored.logprobs and repeated.logprobs:
        return measure_logprob_distance(stored, repeated) <= MAX_LOGPROB_DISTANCE
    return stored.text == repeated.text
