"""Phrasing as a kind of evidence, for a log in which the bases answer the suspect's prompts."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from voirdire.engine.core.normalization import normalize_text
from voirdire.engine.evidence.phrasing import betting, ngram_overlap
from voirdire.engine.evidence.protocol import Evidence, History, TokenContributions, Weighing
from voirdire.engine.records import Answer, Finding, Query

# A sibling that was trained on the same data leads by about this much. See docs/transcripts.md.
MIN_LEAD = 2.0
# With fewer rivals, a base's unique n-grams are only those of any model of its time.
MIN_BASES = 5
MIN_PROMPTS = 30
# A rival is comparable if it shares an n-gram with the suspect or another base in this fraction,
# and this number, of the prompts. Text that resembles no other model's is no control.
COMPARABLE_FRACTION, MIN_COMPARABLE_PROMPTS = 0.01, 2
MIN_COMPARABLE_RIVALS = 2
# This hit rate needs no comparable rival. Independent models reach a third of it, siblings too.
SELF_SUFFICIENT_RATE = 0.3
DISTILLATION_CAVEAT = "Text alone cannot tell descent from training on that model's outputs."


class _HitCounts(NamedTuple):
    """One suspect's rows of the index. Each array has shape (prompt_count, group_count)."""

    hits: np.ndarray
    unique_counts: np.ndarray
    usable: np.ndarray
    overlaps: np.ndarray

    @property
    def rates(self) -> np.ndarray:
        return np.asarray(self.hits.sum(0) / np.maximum(1, self.unique_counts.sum(0)))


class Phrasing(Evidence):
    meaning = (
        "Of the phrases that one base alone uses for a prompt, how many the suspect uses too, as "
        "that base's share against its nearest rival. Training on a base's outputs shows alike."
    )
    version = 2

    def is_applicable(self) -> bool:
        return any(base.is_offline for base in self.lineup.case.bases)

    def unavailable(self) -> str:
        bases = self.lineup.case.bases
        if len(bases) < 2 or not all(base.is_offline for base in bases):
            return "it needs a log in which two bases or more, and no others, are recorded"
        if not any(map(self.lineup.has_all_responses, self.lineup.prepared_prompts)):
            return "no prompt to a suspect was also put to every base"
        return ""

    def obstacles(self) -> Sequence[str]:
        barrier = self._describe_shortage(int(self._is_counted.sum()))
        return [*self._notes, *filter(None, [barrier])]

    def can_match(self) -> bool:
        return not self._describe_shortage(int(self._is_counted.sum()))

    def uses_query(self, query: Query) -> bool:
        return query.is_passive and self.lineup.has_all_responses(query.text)

    def propose(self, history: History) -> list[Query]:
        return []

    def weigh(self, history: History) -> Weighing:
        index, names = self._index, [base.name for base in self.lineup.bases]
        answer_by_row: dict[int, Answer] = {}
        for answer in history.answers:
            row = index.row_by_prompt[answer.query.text] if self.uses_query(answer.query) else None
            if row is not None and self._is_counted[row]:
                answer_by_row.setdefault(row, answer)
        counts, parts = self._count_hits(answer_by_row)
        if len(index.groups) < 2 or not counts.hits.any():
            shortage = self._describe_shortage(len(answer_by_row))
            doubt = _join_sentences(*self._notes, shortage or "It shares no phrase with any base.")
            return Weighing(tuple(Finding(name, doubt) for name in names), doubt=doubt)
        findings = [Finding(name, "", barrier=_describe_exclusion([name])) for name in names]
        leads = np.maximum(MIN_LEAD, ngram_overlap.measure_leads(index))
        for column, group in enumerate(index.groups):
            finding = self._test_group(counts, column, float(leads[column]))
            for base in group:
                findings[base] = replace(finding, base=names[base])
        return Weighing(tuple(findings), parts)

    @cached_property
    def _responses_by_prompt(self) -> dict[str, list[str]]:
        prompts = list(filter(self.lineup.has_all_responses, self.lineup.prepared_prompts))
        rows = zip(prompts, self.lineup.responses(prompts), strict=True)
        return {prompt: [response.text for response in row] for prompt, row in rows}

    @cached_property
    def _index(self) -> ngram_overlap.NgramIndex:
        return ngram_overlap.build_index(self._responses_by_prompt)

    @cached_property
    def _is_counted(self) -> np.ndarray:
        """Whether each row of the index has usable responses from enough bases."""
        min_count = np.clip(len(self._index.groups), 1, 1 + MIN_COMPARABLE_RIVALS)
        return np.asarray(self._index.usable.sum(1) >= min_count)

    @cached_property
    def _labels(self) -> list[str]:
        """Each column's name. Exact copies take the first's; near copies are all named."""
        labels, rows = [], self._responses_by_prompt.values()
        for group in self._index.groups:
            is_exact = len(group) == 1 or all(
                len({normalize_text(row[base]) for base in group}) == 1 for row in rows
            )
            labels.append(" or ".join(self._get_names(group[:1] if is_exact else group)))
        return labels

    @cached_property
    def _notes(self) -> list[str]:
        """Sentences that name the bases and exchanges that are not counted separately."""
        index = self._index
        notes = [
            f"These bases give the same or nearly the same responses, and count as one: "
            f"{', '.join(self._get_names(group))}."
            for group in index.groups
            if len(group) > 1
        ]
        if excluded := set(range(len(self.lineup.bases))).difference(*index.groups):
            notes.append(_describe_exclusion(self._get_names(sorted(excluded))))
        if repeat_count := len(index.row_by_prompt) - len(index.owners):
            notes.append(
                f"Repeated exchanges count once: for {repeat_count:,} of "
                f"{len(index.row_by_prompt):,} prompts, every base repeats an earlier response."
            )
        return notes

    def _get_names(self, bases: Iterable[int]) -> list[str]:
        return [self.lineup.bases[base].name for base in bases]

    def _count_hits(
        self, answer_by_row: dict[int, Answer]
    ) -> tuple[_HitCounts, dict[int, TokenContributions]]:
        """Also return each hit's span and its contribution to the base's rate, in percent."""
        index, rows = self._index, list(answer_by_row)
        unique_counts = index.unique_counts[rows]
        hit_percents = np.round(100 / np.maximum(1, unique_counts.sum(0)), 5).tolist()
        hits, parts = np.zeros_like(unique_counts), {}
        for row_hits, (row, answer) in zip(hits, answer_by_row.items(), strict=True):
            spans = [list[tuple[int, int, float]]() for _ in self.lineup.bases]
            for ngram, span in ngram_overlap.extract_ngrams(answer.response.text).items():
                if (column := index.owners[row].get(ngram)) is not None:
                    row_hits[column] += 1
                    for base in index.groups[column]:
                        spans[base].append((*span, hit_percents[column]))
            parts[answer.number] = tuple(tuple(sorted(base_spans)) for base_spans in spans)
        return _HitCounts(hits, unique_counts, index.usable[rows], index.overlaps[rows]), parts

    def _test_group(self, counts: _HitCounts, column: int, lead: float) -> Finding:
        """Test whether the bases in `column` lead every rival by more than the factor `lead`."""
        label, prompt_count = self._labels[column], len(counts.hits)
        scores = betting.build_paired_scores(
            counts.hits, counts.unique_counts, counts.usable, column
        )
        nearest = scores.select_nearest_rival()
        low, high = betting.compute_interval(nearest)
        rate, rival_rate = counts.rates[column], np.delete(counts.rates, column).max()
        summary = (
            f"It uses {rate:.1%} of the phrases that only {label} uses, and at most "
            f"{rival_rate:.1%} of another base's, in {prompt_count:,} answers. A stranger's lead "
            f"reaches {lead:.1f} times."
        )
        return Finding(
            label,
            _join_sentences(
                summary, DISTILLATION_CAVEAT if rate > lead * rival_rate else "", *self._notes
            ),
            odds=betting.compute_e_value(scores, lead),
            estimate=round(float(nearest.compute_fractions()[0]), 4),
            interval=(round(low, 4), round(high, 4)),
            bar=round(lead / (1 + lead), 4),
            barrier=self._describe_shortage(prompt_count) or self._check_rivals(counts, column),
            group=label if len(self._index.groups[column]) > 1 else "",
        )

    def _describe_shortage(self, prompt_count: int) -> str:
        """Say why the log is too small for a match, if it is."""
        base_count = len(self._index.groups)
        if base_count >= MIN_BASES and prompt_count >= MIN_PROMPTS:
            return ""
        return (
            f"A match from a log needs {MIN_BASES} distinct recorded bases that answer "
            f"{MIN_PROMPTS} of the suspect's prompts. Here {base_count} answer {prompt_count:,}. "
            "Add other models of their time, even if they are no candidates."
        )

    def _check_rivals(self, counts: _HitCounts, column: int) -> str:
        """Say why the rivals of `column` cannot control for chance overlap, if they cannot."""
        overlap_counts = (counts.overlaps | (counts.hits > 0)).sum(0)
        min_count = max(MIN_COMPARABLE_PROMPTS, COMPARABLE_FRACTION * len(counts.hits))
        unlike = [rival for rival in np.flatnonzero(overlap_counts < min_count) if rival != column]
        comparable_count = len(overlap_counts) - 1 - len(unlike)
        if comparable_count >= MIN_COMPARABLE_RIVALS:
            return ""
        if counts.rates[column] >= SELF_SUFFICIENT_RATE:
            return ""
        return (
            f"A match from a log needs {MIN_COMPARABLE_RIVALS} rivals that share phrases with the "
            "suspect or another base. These share almost none: "
            f"{', '.join(self._labels[rival] for rival in unlike)}."
        )


def _describe_exclusion(names: Sequence[str]) -> str:
    return (
        "These bases are not counted, since most of their responses are blank, canned or under "
        f"{ngram_overlap.NGRAM_LENGTH} words: {', '.join(names)}."
    )


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
