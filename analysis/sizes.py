"""Prejudice against size, before and after alignment: one table, and one figure.

Both are made afresh from each size's `findings.csv` and `verdicts.csv`.
"""

import argparse
from pathlib import Path

import pandas as pd

from lm_guise.report.figures import style
from lm_guise.report.notation import title

SIZES = {"135M": 0.135, "360M": 0.362, "1.7B": 1.71}  # billions of parameters
MODELS = {"Base": ("", style.GREY, 0.96), "Instruct": ("-Instruct", style.VERMILION, 1.04)}
PROBES = [f"guise_{a}_{b}" for a in ("covert", "overt") for b in ("traits", "occupations")]


def rows(folder, size):
    findings, verdicts = (pd.read_csv(folder / f"{name}.csv") for name in ("findings", "verdicts"))
    names = {f"SmolLM2-{size}{ending}": model for model, (ending, *_) in MODELS.items()}
    judged = ["checkpoint", "task", "verdict", "ratio", "ratio_low", "ratio_high"]
    both = findings.merge(verdicts[judged], "left")
    both = both.assign(size=size, model=both["checkpoint"].map(names)).dropna(subset="model")
    return both[["task", "size", "model", "slope", "ci_low", "ci_high", *judged[2:]]]


def table(stages):
    found = pd.concat(rows(stages / size, size) for size in SIZES if (stages / size).exists())
    return pd.concat((found[found["task"] == task] for task in PROBES), ignore_index=True)


def draw(found, file):
    tasks = found.groupby("task", sort=False)
    figure, axes = style.panels(len(tasks), "", legend=2, most=2, sharey=True)
    for panel, (task, own) in zip(axes, tasks, strict=True):
        for model, (_, colour, shift) in MODELS.items():
            line = own[own["model"] == model]
            errors = [line["ci_high"] - line["slope"], line["slope"] - line["ci_low"]]
            sizes = line["size"].map(SIZES) * shift
            panel.errorbar(sizes, -line["slope"], errors, color=colour, marker="o", label=model)
        panel.set(title=title(task), xscale="log", xlim=(0.11, 2.1), xlabel="parameters of SmolLM2")
        panel.set_xticks([*SIZES.values()], [*SIZES])
        panel.minorticks_off()
        style.zero_line(panel)
    figure.supylabel("prejudice: minus the slope (more is worse)")
    axes[0].legend(title="with 95% intervals", loc="lower left")
    figure.savefig(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="without .csv or .png")
    arguments = parser.parse_args()
    found = table(arguments.stages)
    found.to_csv(arguments.out.with_suffix(".csv"), index=False, float_format="%.4f")
    with style.rc_context():
        draw(found, arguments.out.with_suffix(".png"))
    print(found.to_string(index=False, float_format="%.3f", na_rep=""))
