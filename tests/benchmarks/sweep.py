"""Every timing, each beside its peer or baseline: sweep.py TSE.csv OPENINGS."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    tweets, openings = sys.argv[1:]
    for script, *arguments in (
        ["scaling.py"],
        ["speed.py"],
        ["explainers.py", tweets],
        ["study_cell.py", tweets],
        ["whole_job.py", openings],
    ):
        print(f"\n{script}", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)
