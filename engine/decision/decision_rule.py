"""The verdict on one suspect, made from the findings of any kinds of evidence."""

from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

from msgspec.structs import replace

from voirdire.engine.core.events import EvidenceEvent
from voirdire.engine.evidence.significance import get_critical_e_value
from voirdire.engine.records import Finding, Verdict, format_e_value

# A match must also be this many times better supported than any base outside its own line.
MIN_E_VALUE_RATIO = 20


class Ranking(NamedTuple):
    """The passive methods' order of the bases, each with the share of resamples that it leads."""

    win_rates: dict[str, float]
    is_tied: bool


def drop_ancestors(findings: Sequence[Finding]) -> list[Finding]:
    """Descent from a fine-tune is descent from its parent too, so only the fine-tune is kept."""
    return [
        f
        for f in findings
        if not any(f.base in g.ancestors for g in findings if g.base not in f.ancestors)
    ]


def build_ranking_verdict(passive: Ranking, why: str, settled: bool) -> Verdict:
    """Where no evidence can decide. `why` says so, as a sentence."""
    order = tuple(passive.win_rates)
    if len(order) < 2:
        return Verdict("inconclusive", why, order, is_final=settled)
    if passive.is_tied:
        reason = f"No base ranks first: the usable responses do not separate them. {why}"
        return Verdict("inconclusive", reason, order, is_final=settled, is_tied=True)
    reason = (
        f"{order[0]} ranks first, and does in {passive.win_rates[order[0]]:.0%} of resamples. But "
        f"ordinary text favours whichever base suits the suspect's subject. {why}"
    )
    return Verdict(
        "inconclusive", reason, order, None, 1, settled, tuple(passive.win_rates.values())
    )


def decide_verdict(
    weighings: Sequence[EvidenceEvent], passive: Ranking, kinds: int, ending: str
) -> Verdict:
    """`kinds` is how many kinds are at work. `ending` says why no more can be asked, if so."""
    last = bool(ending)
    sound = [weighed for weighed in weighings if not weighed.invalid_reason]
    if not sound:
        hopeless = all(finding.spent for weighed in weighings for finding in weighed.findings)
        return build_ranking_verdict(passive, weighings[0].invalid_reason, last or hopeless)
    rows = zip(*(weighed.findings for weighed in sound), strict=True)
    findings = sorted((_combine_findings(row, kinds) for row in rows), key=lambda f: -f.estimate)
    needed = get_critical_e_value(len(findings))
    shown = drop_ancestors(
        [f for f in findings if f.odds >= needed and f.estimate > f.bar and not f.barrier]
    )
    first = max(shown, key=lambda finding: finding.odds, default=findings[0])
    ranking = (first.base, *(finding.base for finding in findings if finding is not first))
    verdict = Verdict("inconclusive", first.summary, ranking, None, first.odds, last)
    verdict = replace(
        verdict,
        tokenizer=next((weighed.tokenizer for weighed in sound if weighed.tokenizer), None),
        family=next((weighed.family for weighed in sound if weighed.family), None),
    )
    if shown:
        return _resolve_top_candidate(verdict, first, findings)
    if all(finding.cleared for finding in findings):
        if objectors := [finding for finding in findings if finding.objection]:
            reason = f"{objectors[0].objection} {objectors[0].summary}"
            return replace(verdict, reason=reason, is_final=last or any(f.spent for f in objectors))
        reason = (
            f"Every base is cleared. {first.summary} Very heavy retraining can erase the signs."
        )
        return replace(verdict, outcome="none", reason=reason, is_final=True)
    doubtful = next(finding for finding in findings if not finding.cleared)
    odds = (
        f"The evidence is {format_e_value(doubtful.odds)}, "
        f"and a match needs {format_e_value(needed)}."
    )
    stuck = all(finding.cleared or finding.spent for finding in findings)
    ending = ending or "More queries would not decide it." * stuck
    reason = f"{doubtful.summary} {doubtful.barrier or f'{odds} {ending}'}".rstrip()
    return replace(verdict, reason=reason, is_final=last or stuck)


def _resolve_top_candidate(verdict: Verdict, leader: Finding, findings: list[Finding]) -> Verdict:
    """The leader has passed the threshold. It is a match unless another base is still in play."""
    children = [f for f in findings if leader.base in f.ancestors]
    rivals = [
        f.base
        for f in findings
        if f.odds * MIN_E_VALUE_RATIO > leader.odds
        and not (f is leader or f in children or f.base in leader.ancestors)
        and not (leader.group and f.group == leader.group)
    ]
    if rivals:
        reason = f"{leader.summary} But it cannot be told from {', '.join(rivals)} so far."
        return replace(verdict, reason=reason)
    if not verdict.is_final and (open_ := [f.base for f in children if not (f.cleared or f.spent)]):
        return replace(verdict, reason=f"{leader.summary} It may come through {', '.join(open_)}.")
    if undecided := [f.base for f in children if not f.cleared]:
        reason = f"{leader.summary} Whether it comes through {', '.join(undecided)} is undecided."
        verdict = replace(verdict, reason=reason)
    return replace(verdict, outcome="match", base=leader.group or leader.base, is_final=True)


def _combine_findings(row: Sequence[Finding], kinds: int) -> Finding:
    """One base's findings as one. A mean of e-values is an e-value, however they are related."""
    allowed = [finding for finding in row if not finding.barrier] or row
    return replace(
        max(allowed, key=lambda finding: finding.odds),
        odds=sum(finding.odds for finding in allowed) / kinds,
        estimate=mean(finding.estimate for finding in row),
        cleared=any(finding.cleared for finding in row) and all(f.odds <= 1 for f in row),
        spent=all(finding.spent for finding in row),
        objection=next((finding.objection for finding in row if finding.objection), ""),
    )
