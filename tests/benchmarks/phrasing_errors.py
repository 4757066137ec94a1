"""How often `phrasing` passes a suspect whose lead is at the threshold: [TRIALS] for each cell."""

import sys

from phrasing_simulation import DEPENDENT_SCENARIOS, SCENARIOS, measure_match_rate

PROMPT_COUNTS = (30, 200, 1000, 5000)

if __name__ == "__main__":
    trial_count = int(sys.argv[1]) if sys.argv[1:] else 2000
    print(f"{'Prompts':40}", *(f"{count:7,}" for count in PROMPT_COUNTS))
    for name, scenario in (SCENARIOS | DEPENDENT_SCENARIOS).items():
        rates = (measure_match_rate(scenario, count, trial_count) for count in PROMPT_COUNTS)
        print(f"{name:40}", *(f"{rate:7.2%}" for rate in rates), flush=True)
