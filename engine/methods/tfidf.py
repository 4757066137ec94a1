"""Algorithm 2 of the paper: a vector space with one document for each base."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

lazy from sklearn.feature_extraction.text import TfidfVectorizer

from voirdire.engine.core.progress import ProgressGenerator
from voirdire.engine.methods.method import Measure, Method, Sample, truncate_response


class TfidfCosine(Method):
    meaning = "Mean TF-IDF cosine with all of the base's responses, 0 to 1; higher is closer."
    needs_training = True

    def train(self) -> ProgressGenerator[None]:
        yield from self.lineup.collect_documents_in_steps(self.lineup.prepared_prompts)

    @cached_property
    def _vector_space(self) -> tuple[Any, Any]:
        texts = self.lineup.collect_documents(self.lineup.prepared_prompts)
        documents = [" ".join(map(truncate_response, column)) for column in texts]
        vectorizer = TfidfVectorizer()
        if not any(map(vectorizer.build_analyzer(), documents)):
            return None, None
        return vectorizer, vectorizer.fit_transform(documents)

    def measure(self, samples: Sequence[Sample]) -> list[Measure]:
        vectorizer, documents = self._vector_space
        if vectorizer is None:
            return [Measure((0.0,) * len(self.lineup.bases)) for _ in samples]
        vectors = vectorizer.transform([truncate_response(sample.response) for sample in samples])
        # The rows have unit length, so their product is the cosine.
        return [Measure(tuple(row)) for row in (vectors @ documents.T).toarray().tolist()]
