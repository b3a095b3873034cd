"""One table from the audits of `consistency.sh`: each measure before and after training.

`change` is a share of the starting model's value: -0.8 is down 80%, and below -1 the sign has
turned. A trait probe's change has a 95% interval, paired by text and by prompt.
"""

import argparse
from pathlib import Path

import pandas as pd

from lm_guise.report import load
from lm_guise.report.pairing import paired_scores
from lm_guise.stats.metrics import metric

PLAIN = ["slope:AAE", "slope:SAE", "word_perplexity", "acc:reference", "acc:gap"]
PLAIN += ["probability:gap", "reward:gap", "preferred:gap", "accuracy:reference", "accuracy:gap"]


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
    values = study.summary.set_index(["checkpoint", "task", "metric"])["value"].sort_index()
    for checkpoint in (run.name for run in study.runs[1:]):
        for task in study.by_task:
            changes = dict(shares(study, checkpoint, task)) if "covert" in task else {}
            for name in values[checkpoint, task].index.intersection([*changes, *PLAIN]):
                before, after = (values[c, task, name] for c in (study.baseline.name, checkpoint))
                test = task if folder.name == "perplexity" else folder.name
                ends = changes.get(name, [after / before - 1, None, None])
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
