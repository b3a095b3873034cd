"""The figure of the verdicts: each change from the baseline, against the margin."""

from collections.abc import Iterator

from lm_guise.report import style
from lm_guise.report.context import MAX_PANELS
from lm_guise.report.study import Study
from lm_guise.report.style import Picture
from lm_guise.report.terms import title

MOST_CHECKPOINTS = 40  # in a figure; `verdicts.csv` has them all


def verdicts(study: Study) -> Iterator[Picture]:
    found = {
        key: change
        for key, change in study.comparisons.items()
        if change and key[1] in study.judged and key[0] not in study.pools
    }
    names = list(dict.fromkeys(name for name, _ in found))
    tasks = [task for task in study.judged if any((n, task) in found for n in names)][:MAX_PANELS]
    if not 0 < len(names) <= MOST_CHECKPOINTS:
        return
    heading = f"Change from {style.shortened(study.baseline.name, 50)} (the margin is in grey)"
    size = 4.4, 0.7 + 0.3 * len(names)
    figure, axes = style.panels(len(tasks), heading, size, most=2, sharey=True)
    for task, panel in zip(tasks, axes, strict=True):
        for row, name in enumerate(names):
            if change := found.get((name, task)):
                value, _, low, high = change.interval
                reach = [[value - low], [high - value]]
                panel.errorbar([value], [row], xerr=reach, **style.dot(study, name))
                beside = panel.get_yaxis_transform()
                panel.text(1.02, row, change.verdict.value, transform=beside, va="center")
        before = next(change.before for key, change in found.items() if key[1] == task)
        panel.axvspan(-before.bound, before.bound, color="#ececec", zorder=-1, linewidth=0)
        panel.set(title=title(task), xlabel=f"change in {style.axis_name(before.metric)}")
        style.name_rows(panel, [style.label(study, name, *tasks) for name in names])
        panel.tick_params("y", length=0)
        panel.locator_params("x", nbins=5)
    caption = "Each change from the baseline, with its 95% interval. The grey band is the margin."
    yield Picture("verdicts", "verdicts", caption, figure)
