"""Translation edit rate (Snover et al. 2006) between each base's response and the suspect's."""

from collections.abc import Callable, Iterator
from itertools import groupby, takewhile

from rapidfuzz.distance import Levenshtein
from sacrebleu.metrics.lib_ter import BeamEditDistance, trace_to_alignment

from voirdire.engine.methods.mt_metric import TranslationMetric

# Tercom's limits on its search, which sacreBLEU's scores depend on.
MAX_SHIFT_SIZE, MAX_SHIFT_DISTANCE, MAX_SHIFT_CANDIDATES = 10, 50, 1000
# A moved phrase's length, minus its start, minus its goal, and the result. Ties go to the largest.
Shift = tuple[int, int, int, list[str]]


class Ter(TranslationMetric):
    meaning = "Mean edits per 100 words from the base's response to the suspect's; lower is closer."
    lower_is_closer = True
    max_transcript_responses = 1500

    @staticmethod
    def compute_metric(hypothesis: str, reference: str) -> float:
        """sacreBLEU's score: move phrases while that saves edits, then count moves and edits."""
        words, wanted = hypothesis.lower().split(), reference.lower().split()
        if not wanted:
            return 100.0 * bool(words)
        distance, made, tried = BeamEditDistance(wanted), 0, 0
        while True:
            edits, trace = distance(words)
            moves = list(_iter_shifts(words, wanted, trace))
            tried += len(moves)
            if tried >= MAX_SHIFT_CANDIDATES or not moves:
                break
            # The beam's distance is slow, so a quick lower bound, nearly always met, goes first.
            gain, moved = _select_best_shift(
                moves, lambda row: Levenshtein.distance(row, wanted), edits
            )
            if gain > 0 and distance(moved)[0] != edits - gain:
                gain, moved = _select_best_shift(moves, lambda row: distance(row)[0], edits)
            if gain <= 0:
                break
            words, made = moved, made + 1
        return float(100 * (made + edits) / len(wanted))


def _select_best_shift(
    moves: list[Shift], cost: Callable[[list[str]], int], edits: int
) -> tuple[int, list[str]]:
    gain, move = max((edits - cost(move[-1]), move) for move in moves)
    return gain, move[-1]


def _iter_shifts(words: list[str], wanted: list[str], trace: str) -> Iterator[Shift]:
    """Each way to take a misplaced phrase to where the reference has it and the words do not."""
    aligned, missed, misplaced = trace_to_alignment(trace.translate(str.maketrans("id", "di")))
    count = 0
    for start, there, length in _iter_shared_phrases(words, wanted):
        end = start + length
        useful = any(misplaced[start:end]) and any(missed[there : there + length])
        if useful and not start <= aligned[there] < end:
            rest = words[:start] + words[end:]
            goals = (aligned[n] + 1 if n >= 0 else 0 for n in range(there - 1, there + length))
            for goal, _ in groupby(goals):
                cut, count = goal - length * (goal > end), count + 1
                yield length, -start, -goal, rest[:cut] + words[start:end] + rest[cut:]
            if count >= MAX_SHIFT_CANDIDATES:
                return


def _iter_shared_phrases(words: list[str], wanted: list[str]) -> Iterator[tuple[int, int, int]]:
    """The start of each in the words and in the reference, and its length."""
    for start, word in enumerate(words):
        for there, other in enumerate(wanted):
            if word == other and abs(there - start) <= MAX_SHIFT_DISTANCE:
                pairs = zip(words[start : start + MAX_SHIFT_SIZE], wanted[there:], strict=False)
                for length, _ in enumerate(takewhile(lambda pair: pair[0] == pair[1], pairs), 1):
                    yield start, there, length
