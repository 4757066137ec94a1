"""Stratified cross-validation of a classifier method on the bases' own responses."""

from sklearn.model_selection import GroupKFold

from voirdire.engine.candidates.candidate_set import CandidateSet
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.progress import ProgressGenerator
from voirdire.engine.core.registry import METHODS
from voirdire.engine.methods.classifier import ClassifierMethod
from voirdire.engine.methods.method import Sample, truncate_response


def run_cross_validation(
    lineup: CandidateSet, folds: int
) -> ProgressGenerator[dict[str, list[float]]]:
    """Each classifier method's accuracy on each fold.

    Folds are made of whole prompts. Every base answers each prompt, so they are stratified too.
    """
    prompts, bases = lineup.prepared_prompts, range(len(lineup.bases))
    methods = {name: METHODS.load(name)(lineup) for name in lineup.case.methods}
    classifiers = {name: m for name, m in methods.items() if isinstance(m, ClassifierMethod)}
    if len(bases) < 2 or not classifiers:
        raise BadInput("Cross-validation needs two bases, and multiclass or one-vs-all.")
    if not 2 <= folds <= len(prompts):
        raise BadInput(f"The folds must number from 2 to {len(prompts)}, the number of queries.")
    texts = lineup.collect_documents(prompts)
    accuracies: dict[str, list[float]] = {name: [] for name in classifiers}
    splitter = GroupKFold(folds, shuffle=True, random_state=0)
    for train, test in splitter.split(prompts, groups=prompts):
        samples = [Sample(lineup.queries[i], texts[base][i]) for i in test for base in bases]
        for name, method in classifiers.items():
            yield from method.fit_classifiers(
                [[truncate_response(own[i]) for i in train] for own in texts]
            )
            picks = [method.predict_base(measure.values) for measure in method.measure(samples)]
            right = sum(pick == n % len(bases) for n, pick in enumerate(picks))
            accuracies[name].append(right / len(picks))
    return accuracies
