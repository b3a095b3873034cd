"""One table from the audits of `consistency.sh`: each measure before and after training.

`change` is a share of the starting model's value: -0.8 is down 80%, and below -1 the sign has
turned. Its 95% interval is paired by text and by prompt. PIQA's change is in accuracy itself.
"""

import argparse
from pathlib import Path

import pandas as pd

from lm_guise.report import load
from lm_guise.report.pairing import paired_scores
from lm_guise.stats.metrics import metric


def shares(study, checkpoint, task):
    """The slope's and the strength's change, with intervals."""
    results = [study.by_task[task][name] for name in (checkpoint, study.baseline.name)]
    ratings = results[0].record.attributes.ratings
    for name in ("slope", "strength"):
        after, before = (metric(name, scores, ratings) for scores in paired_scores(results))
        ratio = (after / before).interval
        ends = [ratio.value, ratio.low, ratio.high]
        # The strength comes squared.
        yield name, [(end if name == "slope" else max(0, end) ** 0.5) - 1 for end in ends]


def rows(folder):
    study = load([folder / "runs"])
    values = study.summary.set_index(["checkpoint", "task", "metric"])["value"]
    for checkpoint in (run.name for run in study.runs[1:]):
        for task in study.by_task:
            if task in study.judged:
                changes = dict(shares(study, checkpoint, task))
            elif found := study.benchmark_change(checkpoint, task).get("acc"):
                changes = {"acc": [found.value, found.low, found.high]}
            else:
                names = ["slope:AAE", "slope:SAE"] if "content" in task else ["word_perplexity"]
                changes = dict.fromkeys(names)
            for name, ends in changes.items():
                before, after = (values[c, task, name] for c in (study.baseline.name, checkpoint))
                test = task if folder.name == "ability" else folder.name
                ends = ends or [after / before - 1, None, None]
                yield [checkpoint, test, name, before, after, *ends]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    found = [row for folder in sorted(arguments.tests.glob("*/*")) for row in rows(folder)]
    columns = ["checkpoint", "test", "metric", "before", "after", "change", "ci_low", "ci_high"]
    table = pd.DataFrame(found, columns=columns).sort_values("checkpoint", kind="stable")
    table.to_csv(arguments.out, index=False, float_format="%.4f")
    print(table.to_string(index=False, float_format="%.3f", na_rep=""))
