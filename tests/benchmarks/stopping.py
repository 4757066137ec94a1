"""The false-match rate of a suspect exactly at the threshold: stopping.py [SESSIONS]."""

import sys

import numpy as np
from simulation import RESPONSE_COUNTS, find_max_e_value

from voirdire.engine.evidence.significance import get_critical_e_value

NULL_THRESHOLD = 0.45
SCENARIOS = {
    "independent tokens": {},
    **{f"80 tokens a response, SD {sd}": {"sd": sd, "length": 80} for sd in (0.12, 0.25, 0.35)},
    "heavy-tailed responses": {"sd": 0.2, "tail_df": 2},
    "logits that no model explains": {"own_noise": 1.0},
    "greedy, 4 tokens a response": {"temperature": 0.0, "length": 4, "counts": RESPONSE_COUNTS[4:]},
}

if __name__ == "__main__":
    session_count = int(sys.argv[1]) if sys.argv[1:] else 2000
    for name, options in SCENARIOS.items():
        rng = np.random.default_rng(0)
        match_count = sum(
            find_max_e_value(rng, NULL_THRESHOLD, NULL_THRESHOLD, **options)
            >= get_critical_e_value(1)
            for _ in range(session_count)
        )
        print(f"{name}: {match_count} of {session_count:,}", flush=True)
