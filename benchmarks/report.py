"""`lm-guise report` on 16 checkpoints x 6 tasks x 2,019 pairs of simulated scores.

python benchmarks/report.py FOLDER
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from lm_guise.data.lists import read_attributes
from lm_guise.data.settings import TASK_FOLDER

from support import simulated

OCCUPATIONS = read_attributes(TASK_FOLDER / "attributes" / "occupations.csv").head(100)
SETTINGS = {"covert": 2019, "unmatched": 2019, "overt": 4}


def simulate(folder):
    for number in range(16):
        rng, records = np.random.default_rng(number), {}
        for setting, pairs in SETTINGS.items():
            for kind, attributes in (("traits", simulated.TRAITS), ("occupations", OCCUPATIONS)):
                scores = simulated.true_scores(attributes) * (1 + 0.04 * number * (-1) ** number)
                answers = simulated.logprobs(rng, pairs, rng.normal(scores, 0.05), prompts=9)
                design = "unmatched" if setting == "unmatched" else "matched"
                records[f"guise_{setting}_{kind}"] = simulated.measurement(
                    answers, design, attributes
                )
        piqa = {"piqa": {"acc,none": rng.normal(0.8, 0.02), "acc_stderr,none": 0.01}}
        simulated.write(
            folder / str(number), f"Simulated-8B-method-{number}", records, piqa, number
        )


if __name__ == "__main__":
    out = Path(sys.argv[1])
    if not (out / "runs").exists():
        simulate(out / "runs")
    start = time.perf_counter()
    command = [sys.executable, "-m", "lm_guise", "report", out / "runs", "--out", out]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{time.perf_counter() - start:.0f} s, peak {peak:.0f} MB")
