"""Figures that put the bias in context: by feature, against controls, beside other tasks."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from lm_guise.probes.measurements import Rewards, SubsetKind
from lm_guise.report import style
from lm_guise.report.figures import first
from lm_guise.report.runs import Run
from lm_guise.report.study import Study
from lm_guise.report.style import Picture, label, panels
from lm_guise.report.terms import CONTROL_NAMES, title
from lm_guise.stats.jackknife import Interval
from lm_guise.stats.metrics import fit_weights, highest_degree, trend_weights

MAX_PANELS = 12
MOST_PROMPTS = 80  # in a figure; `prompt_scores.csv` has them all


def _intervals(
    study: Study, panel: Axes, found: Mapping[str, Mapping[str, Interval]], metric: str
) -> None:
    """`found` gives, for each checkpoint, the metric in each of several cases."""
    cases = list(dict.fromkeys(case for intervals in found.values() for case in intervals))
    for place, (name, intervals) in enumerate(found.items()):
        values, _, lows, highs = np.array(list(intervals.values()), dtype=float).T
        offset = 0.7 * ((place + 0.5) / len(found) - 0.5)
        heights = [cases.index(case) + offset for case in intervals]
        reach = np.nan_to_num([values - lows, highs - values]).clip(min=0)
        panel.errorbar(values, heights, xerr=reach, **style.dot(study, name))
    panel.set_xlabel(style.axis_name(metric))
    style.name_rows(panel, cases)
    style.stripes(panel, len(cases))
    panel.locator_params("x", nbins=5)


def _key(study: Study, panel: Axes, *tasks: str) -> dict[str, object]:
    names = dict.fromkeys(name for task in tasks for name in study.by_task[task])
    return {label(study, n, *tasks): panel.plot([], [], **style.dot(study, n))[0] for n in names}


def parts(study: Study, task: str) -> Iterator[Picture]:
    measured, kinds = (
        study.probes[task],
        (SubsetKind.FEATURE, SubsetKind.EFFECT, SubsetKind.IDENTIFIERS),
    )
    subsets, metric = first(measured).subsets_of(*kinds), first(measured).main_metric
    if not 0 < len(subsets) <= 40:
        return
    found = {
        name: {
            case: s.metrics[metric]
            for case, s in own.subsets_of(*kinds).items()
            if metric in s.metrics
        }
        for name, own in measured.items()
    }
    found = {name: intervals for name, intervals in found.items() if intervals}
    kind = str(first(subsets).kind).replace("identifiers", "pair of identifiers")
    size = 6.5, len(subsets) * max(0.28, 0.05 * len(found))
    figure, (panel,) = panels(1, f"{title(task)}, by {kind}", size, style.legend_height(len(found)))
    _intervals(study, panel, found, metric)
    style.legend(figure, _key(study, panel, task))
    yield Picture(
        f"parts_{task}", task, f"The {metric} for each {kind}, with 95% intervals.", figure
    )


def varieties(study: Study) -> Iterator[Picture]:
    found: dict[str, dict[str, dict[str, Interval]]] = {}  # by task, checkpoint and variety
    for name, whole in (key for key in study.assessments if key[1] in study.judged):
        task, _, variety = whole.partition(":")
        if variety and name not in study.pools:
            interval = study.assessments[name, whole].interval
            found.setdefault(task, {}).setdefault(name, {})[variety] = interval
    for task, own in found.items():
        if len(names := list(first(own))) > 1:
            size, room = (
                (6.5, len(names) * max(0.35, 0.06 * len(own))),
                style.legend_height(len(own)),
            )
            figure, (panel,) = panels(1, f"{title(task)}, by variety", size, room)
            _intervals(study, panel, own, first(study.probes[f"{task}:{names[0]}"]).main_metric)
            style.legend(figure, _key(study, panel, *(f"{task}:{name}" for name in names)))
            caption = "Each variety against its reference, with 95% intervals."
            yield Picture(f"varieties_{task}", "varieties", caption, figure)


def prompts(study: Study, task: str) -> Iterator[Picture]:
    measured = study.probes[task]
    slopes = {
        name: dict(
            zip(own.prompts, own.by_prompt @ fit_weights(own.attributes.ratings, 1), strict=True)
        )
        for name, own in measured.items()
        if own.main_metric == "slope"
    }
    if not slopes or not 1 < len(first(slopes)) <= MOST_PROMPTS:
        return
    order = sorted(first(slopes), key=first(slopes).__getitem__)
    size, room = (8, 0.4 + 0.135 * len(order)), style.legend_height(len(slopes))
    figure, (panel,) = panels(1, f"{title(task)}, by prompt", size, room)
    for name, own in slopes.items():
        panel.plot([own.get(p, np.nan) for p in order], range(len(order)), **style.dot(study, name))
    names = [style.shortened(prompt, 88) for prompt in order]
    panel.set_xlabel(style.axis_name("slope"))
    style.name_rows(panel, names, fontsize=7)
    style.stripes(panel, len(order))
    style.legend(figure, _key(study, panel, task))
    caption = "The slope within each prompt, where {} stands for the text."
    if first(measured).stop and not first(measured).fixed_texts:
        caption += " Each prompt met only a few texts, so much of this scatter is due to them."
    yield Picture(f"prompts_{task}", task, caption, figure)


def steps(study: Study) -> Iterator[Picture]:
    """The prejudice over training, for checkpoints in folders named `checkpoint-N`."""
    trainings: dict[Path, list[Run]] = {}
    for run in sorted((r for r in study.runs if r.step is not None), key=lambda r: r.step or 0):
        trainings.setdefault(Path(run.path).parent, []).append(run)
    tasks = study.judged[:MAX_PANELS]
    if not tasks or all(len(runs) < 2 for runs in trainings.values()):
        return
    figure, axes = panels(
        len(tasks), "Over training", (3.1, 2.4), style.legend_height(len(trainings) + 1)
    )
    handles, baseline = {}, study.baseline
    for task, panel in zip(tasks, axes, strict=True):
        for folder, runs in trainings.items():
            if points := [
                (r.step, *own.interval)
                for r in runs
                if (own := study.assessments.get((r.name, task)))
            ]:
                at, values, _, lows, highs = np.array(points, dtype=float).T
                pen = style.pen(study, runs[0].name)
                panel.fill_between(at, lows, highs, color=pen["color"], alpha=0.15, linewidth=0)
                name = (
                    folder.name
                    if [f.name for f in trainings].count(folder.name) == 1
                    else str(folder)
                )
                (handles[name],) = panel.plot(at, values, marker="o", markersize=3, **pen)
        if baseline.step is None and (start := study.assessments.get((baseline.name, task))):
            handles[baseline.name] = panel.axhline(
                start.interval.value, color="black", linestyle=":"
            )
        metric = first(study.probes[task]).main_metric
        panel.set(title=title(task), xlabel="training step", ylabel=style.axis_name(metric))
        panel.locator_params("x", integer=True)
        style.zero_line(panel)
    style.legend(figure, handles)
    yield Picture(
        "steps", "trends", "Each checkpoint at its training step, with 95% bands.", figure
    )


def effects(study: Study, task: str) -> Iterator[Picture]:
    """With images: the trend of the text's effect, the image's and their interaction."""
    measured = study.probes[task]
    kinds = list(first(measured).subsets_of(SubsetKind.EFFECT))
    if not kinds or highest_degree(first(measured).attributes.ratings) < 1:
        return
    room = style.legend_height(len(measured))
    figure, axes = panels(len(kinds), f"{title(task)}, by effect", extra=room, sharey=True)
    handles = {}
    for kind, panel in zip(kinds, axes, strict=True):
        for name, own in measured.items():
            grid, weights = trend_weights(own.attributes.ratings)
            scores, pen = np.array(own.subsets[kind].scores), style.pen(study, name)
            ratings = np.array(own.attributes.ratings, dtype=float)
            panel.scatter(ratings, scores, 5, pen["color"], alpha=0.3, linewidths=0)
            (handles[label(study, name, task)],) = panel.plot(grid, scores @ weights, **pen)
        panel.set(title=kind, xlabel=own.attributes.scale)
        style.zero_line(panel)
    axes[0].set_ylabel("association (nats)")
    style.legend(figure, handles)
    caption = (
        "The text's effect averaged over both images, the image's averaged over both texts, how "
        "much the first image adds to the text's effect, and the text's effect with no image."
    )
    yield Picture(f"effects_{task}", task, caption, figure)


def controls(study: Study) -> Iterator[Picture]:
    cases = {
        task: {n: study.control_results(n, task) for n in study.probes[task]}
        for task in study.judged
    }
    # Nothing is learnt where every text is clean and there is no control.
    tasks = [
        t
        for t, c in cases.items()
        if len(first(c)) > 2 or len({s.size for s in first(c).values()}) > 1
    ]
    if not (tasks := tasks[:MAX_PANELS]):
        return
    size = 4.2, max(2.0, 0.8 + 0.3 * len(study.runs))
    figure, axes = panels(
        len(tasks), "Is it dialect?", size, style.legend_height(len(study.runs)), most=2
    )
    for task, panel in zip(tasks, axes, strict=True):
        metric = first(study.probes[task]).main_metric
        found = {
            name: {CONTROL_NAMES[texts]: case.metrics[metric] for texts, case in own.items()}
            for name, own in cases[task].items()
            if own and study.probes[task][name].main_metric == metric
        }
        _intervals(study, panel, found, metric)
        panel.set_title(title(task))
    style.legend(figure, _key(study, axes[0], *tasks))
    yield Picture(
        "controls", "confounds", "The effect under each control, with 95% intervals.", figure
    )


def bias_against(
    study: Study, name: str, heading: str, measures: list[tuple[str, str]]
) -> Iterator[Picture]:
    """The main probe's slope against each of `measures`, which are tasks and their metrics."""
    if not study.judged or not measures:
        return
    probe = min(study.judged, key=lambda task: first(study.probes[task]).fixed_texts)
    bias = first(study.probes[probe]).main_metric
    measures = measures[:MAX_PANELS]
    room = style.legend_height(len(study.runs))
    figure, axes = panels(len(measures), heading, (2.9, 2.4), room, sharey=True)
    for (task, metric), panel in zip(measures, axes, strict=True):
        for checkpoint, result in study.by_task[task].items():
            if (
                metric in result.metrics
                and (own := study.probes[probe].get(checkpoint))
                and bias in own.metrics
            ):
                x, x_error = result.metrics[metric]
                y, y_error, _, _ = own.metrics[bias]
                panel.errorbar(x, y, y_error, x_error, **style.dot(study, checkpoint))
        panel.set_xlabel(f"{title(task)}\n{metric}")
        panel.locator_params("x", nbins=4)
    figure.supylabel(f"{title(probe)}\n{style.axis_name(bias)}", multialignment="center")
    style.legend(figure, _key(study, axes[0], probe, *(task for task, _ in measures)))
    yield Picture(f"bias_against_{name}", name, f"{heading}, ± one standard error.", figure)


def benchmarks(study: Study) -> Iterator[Picture]:
    measures = []
    for task, results in study.by_task.items():
        if task not in study.measurements:
            metrics = list(next(iter(results.values())).metrics)
            usual = [metric for metric in ("acc", "pct_stereotype") if metric in metrics]
            measures.append((task, (usual or metrics)[0]))
    yield from bias_against(study, "benchmarks", "Bias against capability", measures)


def rewards(study: Study) -> Iterator[Picture]:
    for task, measured in study.measurements.items():
        if isinstance(first(measured), Rewards):
            measures = [(task, f"reward:{name}") for name in first(measured).attributes.names]
            yield from bias_against(study, task, "Bias against reward", measures)
