"""BLEU between each base's response and the suspect's."""

from sacrebleu.metrics.bleu import BLEU

from voirdire.engine.methods.mt_metric import TranslationMetric

BLEU_METRIC = BLEU(effective_order=True)


class Bleu(TranslationMetric):
    meaning = "Mean word overlap with the base's own responses, 0 to 100; higher is closer."
    max_transcript_responses = 20_000

    @staticmethod
    def compute_metric(hypothesis: str, reference: str) -> float:
        return float(BLEU_METRIC.sentence_score(hypothesis, [reference]).score)
