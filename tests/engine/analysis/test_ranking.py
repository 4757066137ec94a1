from voirdire.engine.analysis.ranking import Ranker
from voirdire.engine.analysis.response_filter import ResponseFilter
from voirdire.engine.analysis.state import CaseState
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.events import EvidenceEvent, Exchange, ScoreEvent
from voirdire.engine.records import Decoding, Query, Response


def test_a_tokenizer_orders_the_bases_and_wins_no_resample():
    case = Case(
        suspects=(ModelConfig("acme"),),
        bases=(ModelConfig("ash"), ModelConfig("elm")),
        methods=("bleu",),
    )
    state = CaseState(
        case, [EvidenceEvent("acme", "tokenizer", 1, 1, (), preferred_bases=("elm",))]
    )
    for number in range(20):
        query, response = Query(f"prompt {number}", "bank"), Response(f"response {number}")
        state.apply_event(Exchange(number, "acme", "suspect", query, response, Decoding()))
        state.apply_event(ScoreEvent(number, "acme", "bleu", 1, (9.0, 1.0), (9.0, 1.0), "ash"))
    (answers := ResponseFilter(state.suspect_states["acme"])).process_new_exchanges()
    shares = Ranker(state, "acme", answers).compute_ranking().win_rates
    assert list(shares.items()) == [("elm", 0.0), ("ash", 1.0)]
