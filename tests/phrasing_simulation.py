"""Simulated hit counts of a suspect whose expected rate for a base is `lead` times a rival's."""

from typing import NamedTuple

import numpy as np

from voirdire.engine.evidence.phrasing import betting

THRESHOLD_LEAD = 2.0


class Scenario(NamedTuple):
    """Hits come in passages, of geometric length, at a Poisson rate for each prompt.

    Each pair has the base's value, then the rival's. `prompt_sd` is the standard deviation of a
    log-normal factor that both rates share. `topic_sd` is that of separate factors for the base and
    the rival, which are constant over `topic_size` prompts.
    """

    rival_hits: float = 1.0
    passage_lengths: tuple[float, float] = (1, 1)
    ngram_counts: tuple[int, int] = (100, 100)
    prompt_sd: float = 0.0
    topic_sd: float = 0.0
    topic_size: int = 10
    rival_failure_rate: float = 0.0


SCENARIOS = {
    "sparse hits": Scenario(rival_hits=0.05),
    "dense hits": Scenario(rival_hits=10),
    "hits in passages": Scenario(passage_lengths=(5, 5)),
    "long passages for the base only": Scenario(passage_lengths=(20, 1)),
    "long passages for the rival only": Scenario(passage_lengths=(1, 20)),
    "prompts of uneven difficulty": Scenario(prompt_sd=1.5),
    "a base with longer responses": Scenario(ngram_counts=(400, 100)),
    "a base with shorter responses": Scenario(ngram_counts=(25, 100)),
    "a rival that fails on 40% of prompts": Scenario(rival_failure_rate=0.4),
    "mildly dependent prompts": Scenario(topic_sd=0.3),
}
# These break the test's requirement of independent prompts by enough to exceed its error rate.
DEPENDENT_SCENARIOS = {
    "strongly dependent prompts": Scenario(topic_sd=1.0),
}


def simulate_scores(rng, scenario, prompt_count, lead=THRESHOLD_LEAD):
    def draw_factors(sd, shape):
        return rng.lognormal(-(sd**2) / 2, sd, shape)

    unique_counts = np.tile(scenario.ngram_counts, (prompt_count, 1))
    topics = np.arange(prompt_count) // scenario.topic_size
    means = scenario.rival_hits * np.array([lead, 1]) * unique_counts / scenario.ngram_counts[1]
    means *= draw_factors(scenario.prompt_sd, (prompt_count, 1))
    means *= draw_factors(scenario.topic_sd, (topics[-1] + 1, 2))[topics]
    lengths = np.array(scenario.passage_lengths)
    passages = rng.poisson(means / lengths)
    hits = passages + (passages > 0) * rng.negative_binomial(np.maximum(1, passages), 1 / lengths)
    usable = rng.random((prompt_count, 2)) >= [0, scenario.rival_failure_rate]
    return betting.build_paired_scores(hits * usable, unique_counts * usable, usable, 0)


def measure_match_rate(scenario, prompt_count, trial_count, lead=THRESHOLD_LEAD):
    """Return the fraction of trials whose e-value reaches 100, which is an error rate of 1%."""
    rng = np.random.default_rng(0)
    trials = (simulate_scores(rng, scenario, prompt_count, lead) for _ in range(trial_count))
    return np.mean([betting.compute_e_value(scores, THRESHOLD_LEAD) >= 100 for scores in trials])
