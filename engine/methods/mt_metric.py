"""Algorithm 1 of the paper: a translation metric, with the suspect as the reference."""

from collections.abc import Sequence

from voirdire.engine.methods.method import Measure, Method, Sample, truncate_response


class TranslationMetric(Method):
    is_pairwise = True

    @staticmethod
    def compute_metric(hypothesis: str, reference: str) -> float:
        raise NotImplementedError

    def unavailable(self) -> str:
        if any(map(self.lineup.has_all_responses, self.lineup.prepared_prompts)):
            return ""
        return "no prompt to a suspect was also put to every base"

    def accepts_sample(self, sample: Sample) -> bool:
        return super().accepts_sample(sample) and self.lineup.has_all_responses(sample.query.text)

    def measure(self, samples: Sequence[Sample]) -> list[Measure]:
        answers = self.lineup.responses([sample.query.text for sample in samples])
        return [
            Measure(tuple(self._score_pair(answer.text, sample.response) for answer in row))
            for sample, row in zip(samples, answers, strict=True)
        ]

    def _score_pair(self, base: str, suspect: str) -> float:
        return self.compute_metric(truncate_response(base), truncate_response(suspect))
