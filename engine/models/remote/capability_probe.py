"""The connection check: a few ordinary queries that show what a server does to text."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from voirdire.engine.models.dialects.dialect import Dialect
from voirdire.engine.records import Decoding, EndpointCapabilities, Mode, Query, Response

ProbeExchanges = Sequence[tuple[Query, Response]]
# Long enough for two samples to differ.
PROBE_MAX_TOKENS = 24
MAX_PROBE_COUNT = 4
# After this many server errors, an optional part of the check is taken to be their cause.
MAX_ERRORS_PER_PROBE = 2
# Phrases that every model completes alike.
CAPABILITY_PROBES = tuple(
    Query(prompt, "check", why="shows what the server does to text", expected=expected)
    for prompt, expected in (
        ("Monday, Tuesday, Wednesday, Thursday,", " Friday"),
        ("He was born in the United States and lives in Los", " Angeles"),
        ("January, February, March, April, May,", " June"),
    )
)
# Only an open prefill is finished in mid-word. A new turn may well begin with "Friday".
PREFILL_PROBE = Query(
    "Zorblax met Quintrellow. Then Zorblax smiled at Quintrellow, and waved to Quintrell",
    "check",
    why="shows whether the server keeps a prefill open",
    expected="ow",
)


def select_next_probe(
    asked: ProbeExchanges,
    dialect: Dialect,
    logprobs: int,
    prefill: bool = True,
    failed: Sequence[Query] = (),
) -> Query | None:
    """The first check twice, to expose sampling; then others, until one comes back right.

    The second asks for log-probabilities, if they are wanted. `failed` has the checks that the
    server failed on. Their prompts, or the request for log-probabilities, may have been the cause.
    """
    error_counts = Counter(query.prompt for query in failed)
    if sum(query.decoding.logprobs > 0 for query in failed) >= MAX_ERRORS_PER_PROBE:
        logprobs = 0
    prefill &= dialect.supports_prefill
    answered = sum(not response.withheld for _, response in asked)
    known = (dialect.is_chat and not prefill) or infer_capabilities(asked, dialect).continues
    if len(asked) >= MAX_PROBE_COUNT or (answered >= 2 and known):
        return None
    checks = {check.prompt: check for check in CAPABILITY_PROBES}
    answered_prompts = [q.prompt for q, r in asked if q.prompt in checks and not r.withheld]
    if answered == 1 and answered_prompts:
        check = checks[answered_prompts[0]]
    else:
        check = min(
            CAPABILITY_PROBES, key=lambda c: (c.prompt in answered_prompts, error_counts[c.prompt])
        )
    if dialect.is_chat and answered >= 2 and any(q.matches_expected(r.text) for q, r in asked):
        is_asked = any(query.prompt == PREFILL_PROBE.prompt for query, _ in asked)
        if is_asked or error_counts[PREFILL_PROBE.prompt] >= MAX_ERRORS_PER_PROBE:
            return None
        check = PREFILL_PROBE
    mode: Mode = "completion" if not dialect.is_chat else "prefill" if prefill else "chat"
    decoding = Decoding(PROBE_MAX_TOKENS, logprobs=logprobs if answered == 1 else 0)
    return replace(check, mode=mode, decoding=decoding)


def infer_capabilities(asked: ProbeExchanges, dialect: Dialect) -> EndpointCapabilities:
    asked = [(query, response) for query, response in asked if not response.withheld]
    # No check can be continued by repeating it, so a response that starts with one is an echo.
    # Only in a chat may a model itself repeat what it was told.
    echoed = any(
        r.echo_removed or (q.mode != "chat" and r.text.startswith(q.prompt)) for q, r in asked
    )
    echoes = echoed if dialect.echoes_prompt is None else dialect.echoes_prompt
    texts = [
        (q, strip_prompt_echo(q, response, EndpointCapabilities(echoes=echoes)).text)
        for q, response in asked
    ]
    continues = any(
        text.startswith(q.expected) if q.mode == "prefill" else q.matches_expected(text)
        for q, text in texts
        if q.mode != "chat"
    )
    samples = len({text for _, text in texts[:2]}) > 1
    uncontrolled = {*response.uncontrolled for _, response in asked}
    return EndpointCapabilities(
        continues=continues,
        prefill=continues and dialect.is_chat,
        echoes=echoes,
        strips=(continues or not dialect.is_chat) and not any(t[:1].isspace() for _, t in texts),
        samples=samples,
        chat=dialect.is_chat,
        logprobs=any(
            alternatives.keys() - {token}
            for _, response in asked
            for token, alternatives in response.logprobs
        ),
        # The checks ask for a temperature of 0, so a server that samples has ignored it.
        uncontrolled=tuple(sorted(uncontrolled | ({"temperature"} if samples else set()))),
    )


def strip_prompt_echo(query: Query, response: Response, route: EndpointCapabilities) -> Response:
    """Remove the prompt only where the server echoes: a real continuation can repeat it."""
    if route.echoes and query.mode != "chat" and not response.echo_removed:
        for echo in (query.text, query.text.lstrip()):
            if response.text.startswith(echo):
                return replace(response, text=response.text[len(echo) :], echo_removed=True)
    return response
