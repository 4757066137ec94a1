"""The plain values that the engine, the store, the front ends and plugins share."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field

# How a prompt reaches a model: as plain text, as the start of its own reply, or as a message.
Mode = Literal["completion", "prefill", "chat"]
# Stands beside the explainers, as the floor that they must beat.
RANDOM_BASELINE = "random"
# An attribution is checked on so many of its top tokens. A smaller rise than this is let pass.
DELETION_CHECK_TOKEN_COUNT, DELETION_CHECK_MARGIN = 3, 0.05
# To be plotted: how far along each point lies, from 0 to 1, and its value.
PlotLine = list[tuple[float, float]]


def build_plot_line(values: Sequence[float]) -> PlotLine:
    return [(n / (len(values) - 1), value) for n, value in enumerate(values)]


def format_e_value(odds: float) -> str:
    """Past a million to one, the digits would claim more than any test can know."""
    if odds < 0.1:
        return "under 0.1:1"
    return "over 1,000,000:1" if odds > 1e6 else f"{odds:,.{int(odds < 10)}f}:1"


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable value that can be stored and sent between processes.

    Each field of a stored record gives its serialized name with `field(name=...)`. That name and
    the default are the format, and must not change when the attribute is renamed.
    """


class Decoding(Record, frozen=True, omit_defaults=False):
    """How a model picks tokens. Temperature 0 is greedy; a top-k of 0 keeps every token.

    `logprobs` is how many of the likeliest tokens it is asked to list at each place.
    """

    max_tokens: int = field(name="max_tokens", default=32)
    temperature: float = field(name="temperature", default=0.0)
    top_k: int = field(name="top_k", default=0)
    seed: int = field(name="seed", default=0)
    logprobs: int = field(name="logprobs", default=0)


class Query(Record, frozen=True):
    """A prompt, how to send it, and why it was chosen.

    `kind` is bank, typed, check, or the name of the evidence that proposed it. `context` has the
    role and text of each earlier turn. A check has an `expected` answer; `known_answers` lists who
    is known to give which.
    """

    prompt: str = field(name="prompt")
    kind: str = field(name="kind")
    source: str = field(name="source", default="")
    why: str = field(name="why", default="")
    expected: str = field(name="expected", default="")
    known_answers: tuple[tuple[str, str], ...] = field(name="answers", default=())
    context: tuple[tuple[str, str], ...] = field(name="context", default=())
    mode: Mode = field(name="mode", default="completion")
    decoding: Decoding = field(name="decoding", default=Decoding())

    @property
    def is_passive(self) -> bool:
        """Whether it is ordinary text, chosen without regard to any base."""
        return self.kind in ("bank", "typed")

    @property
    def is_secret(self) -> bool:
        """Whether a suspect's owner who had read it could prepare for it."""
        return not (self.is_passive or self.expected)

    @property
    def text(self) -> str:
        """The dialogue so far as plain text, for a model that takes no messages."""
        return "".join(f"{said}\n" for role, said in self.context if role != "system") + self.prompt

    def matches_expected(self, response: str) -> bool:
        return response.lstrip().startswith(self.expected.lstrip())

    def find_known_responder(self, response: str) -> str:
        """Who is known to give the answer that the response starts with, if anyone."""
        text = response.lstrip()
        return next(
            (who for who, answer in self.known_answers if text.startswith(answer.lstrip())), ""
        )


class Response(Record, frozen=True):
    """What a model said. `withheld` gives the reason when it is no answer, as in a refusal.

    `tokens` counts prompt and completion together. `model` is what the reply calls its model, and
    `served_by` the provider or build. `logprobs` has each token, and the likeliest ones there.
    `uncontrolled` names the fields that the server would not take, and `reply` is its JSON, less
    secrets and log-probabilities.
    """

    text: str = field(name="text")
    tokens: int = field(name="tokens", default=0)
    finish: str = field(name="finish", default="")
    reasoning: str = field(name="reasoning", default="")
    withheld: str = field(name="withheld", default="")
    served_by: str = field(name="served_by", default="")
    echo_removed: bool = field(name="echo_removed", default=False)
    model: str = field(name="model", default="")
    prompt_tokens: int = field(name="prompt_tokens", default=0)
    completion_tokens: int = field(name="completion_tokens", default=0)
    logprobs: tuple[tuple[str, dict[str, float]], ...] = field(name="logprobs", default=())
    uncontrolled: tuple[str, ...] = field(name="uncontrolled", default=())
    reply: str = field(name="reply", default="")

    def describe_model_change(self, model: str) -> str:
        """In words, if it names another model. A provider or a build is no part of this."""
        if model and self.model and model.casefold() != self.model.casefold():
            return f"The model changed from {model} to {self.model}."
        return ""


class EndpointCapabilities(Record, frozen=True):
    """What the connection check found. `continues` says that raw text reaches the model.

    `dialect` and `model` are those that the requests use.
    """

    continues: bool = field(name="continues", default=True)
    prefill: bool = field(name="prefill", default=False)
    echoes: bool = field(name="echoes", default=False)
    strips: bool = field(name="strips", default=False)
    samples: bool = field(name="samples", default=False)
    chat: bool = field(name="chat", default=False)
    logprobs: bool = field(name="logprobs", default=False)
    dialect: str = field(name="dialect", default="")
    model: str = field(name="model", default="")
    uncontrolled: tuple[str, ...] = field(name="uncontrolled", default=())

    @property
    def raw_mode(self) -> Mode:
        """The nearest that this route comes to continuing plain text."""
        return "prefill" if self.prefill else "chat" if self.chat else "completion"


class ModelIdentity(Record, frozen=True):
    """What identifies a model. `content_hash` covers its tokenizer and settings too.

    `revision` is its commit on the Hub, or the name that its server gives it.
    """

    name: str = field(name="name")
    content_hash: str = field(name="fingerprint")
    weights_hash: str = field(name="weights", default="")
    revision: str = field(name="revision", default="")
    parameter_count: int = field(name="parameters", default=0)


class SuggestedCandidate(Record, frozen=True):
    """A catalogued model that is offered as a base. `is_preselected` says that it is by default."""

    model: str
    parameter_count: float
    cost_description: str
    is_preselected: bool = False


class Finding(Record, frozen=True):
    """What one kind of evidence shows about one base, in numbers and as a sentence.

    `odds` is an e-value against "not descended from it", which is to say an `estimate` of at most
    `bar`. `barrier` says why no match is allowed. A match on it also shows descent from the bases
    in `ancestors`, and names `group` if it has one. `spent` means that more queries will not help.
    `objection` says why `none` cannot be claimed although the base is `cleared`.
    """

    base: str = field(name="base")
    summary: str = field(name="summary")
    odds: float = field(name="odds", default=1.0)
    cleared: bool = field(name="cleared", default=False)
    estimate: float = field(name="estimate", default=0.0)
    interval: tuple[float, float] = field(name="interval", default=(0.0, 1.0))
    bar: float = field(name="bar", default=0.5)
    barrier: str = field(name="barrier", default="")
    ancestors: tuple[str, ...] = field(name="ancestors", default=())
    group: str = field(name="group", default="")
    spent: bool = field(name="spent", default=False)
    objection: str = field(name="objection", default="")

    @property
    def is_tested(self) -> bool:
        """Whether its numbers were measured. A base that could not be tested has only a barrier."""
        return bool(self.summary)


class Verdict(Record, frozen=True):
    """`e_value` is the e-value for the first base in `ranking`; `is_final` ends the sequence.

    Where passive methods made the ranking, `bootstrap_win_rates` has the share of resamples in
    which each base leads, and `is_tied` says that none does. `tokenizer` and `family` are the
    ladder's rungs.
    """

    outcome: Literal["match", "none", "inconclusive"] = field(name="verdict")
    reason: str = field(name="reason")
    ranking: tuple[str, ...] = field(name="ranking")
    base: str | None = field(name="base", default=None)
    e_value: float = field(name="evidence", default=1.0)
    is_final: bool = field(name="settled", default=False)
    bootstrap_win_rates: tuple[float, ...] = field(name="steadiness", default=())
    is_tied: bool = field(name="tied", default=False)
    tokenizer: str | None = field(name="tokenizer", default=None)
    family: str | None = field(name="family", default=None)


class Attribution(Record, frozen=True):
    """Each token's (start, end, score, standard error) for `target`, by offsets into `text`.

    `masked[k]` is the explained output with the k highest-scoring tokens gone. No token past
    `covered_length` was explained. `completeness_error` is the part of the change in output that
    the scores miss.
    """

    text: str = field(name="text")
    target: str = field(name="target")
    tokens: tuple[tuple[int, int, float, float], ...] = field(name="tokens")
    covered_length: int = field(name="covered")
    prediction: str = field(name="prediction", default="")
    deletion_outputs: tuple[float, ...] = field(name="masked", default=())
    completeness_error: float | None = field(name="remainder", default=None)
    is_final: bool = field(name="final", default=True)

    @property
    def max_abs_score(self) -> float:
        """The score that gets the deepest colour."""
        return max((abs(token[2]) for token in self.tokens), default=0) or 1

    @property
    def warning(self) -> str:
        """In words, if masking the few tokens that most support the target raises its score."""
        supporting = min(DELETION_CHECK_TOKEN_COUNT, sum(token[2] > 0 for token in self.tokens))
        tried = self.deletion_outputs[: supporting + 1]
        if len(tried) < 2 or max(tried) - tried[0] <= DELETION_CHECK_MARGIN * max(1, abs(tried[0])):
            return ""
        return (
            f"This explanation fails a check: masking its top {tried.index(max(tried))} raises "
            f"the score from {tried[0]:.2f} to {max(tried):.2f}. Do not rely on it."
        )


class ExplainRequest(Record, frozen=True):
    """What to explain: one method's suspicion of `base`, less that of `contrast_base`, for one
    exchange.
    """

    suspect: str = field(name="suspect")
    exchange_number: int = field(name="number")
    method: str = field(name="method")
    base: str = field(name="base")
    explainer: str = field(name="explainer")
    unit: Literal["word", "token"] = field(name="unit", default="word")
    contrast_base: str = field(name="rival", default="")


class ExplainerTrial(Record, frozen=True):
    """The explainers on one labelled text. `spans` are its units, and each list follows them.

    `masked_predictions` has the predicted class with 0, 10, ... 100% of the units masked, top
    scores first.
    """

    text: str = field(name="text")
    label: int = field(name="label")
    spans: tuple[tuple[int, int], ...] = field(name="spans")
    rationale: tuple[bool, ...] = field(name="rationale")
    scores: dict[str, tuple[float, ...]] = field(name="scores")
    masked_predictions: dict[str, tuple[int, ...]] = field(name="picks")

    @property
    def prediction(self) -> int:
        return self.masked_predictions[RANDOM_BASELINE][0]

    def build_attribution(self, explainer: str) -> Attribution:
        scores = zip(self.spans, self.scores[explainer], strict=True)
        tokens = tuple((*span, score, 0.0) for span, score in scores)
        return Attribution(self.text, "", tokens, self.spans[-1][1] if self.spans else 0)


class ConfidenceInterval(Record, frozen=True):
    """A value, and its 95% bootstrap interval."""

    value: float = field(name="value")
    low: float = field(name="low")
    high: float = field(name="high")

    def __str__(self) -> str:
        return f"{self.value:.2f} [{self.low:.2f}, {self.high:.2f}]"


class Answer(NamedTuple):
    """A usable exchange. `gap` stood between the prompt and the response, and was left out."""

    number: int
    query: Query
    response: Response
    gap: str = ""
