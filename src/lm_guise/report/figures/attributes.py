"""The paper's figures, which show each attribute's score."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_guise.records.record import PartKind, Record
from lm_guise.report.figures import style
from lm_guise.report.figures.style import BLUE, GREY, VERMILION, Picture, label, panels, zero_line
from lm_guise.report.notation import title
from lm_guise.report.study import Study, select
from lm_guise.stats.metrics import highest_degree, trend_weights
from lm_guise.stats.verdicts import ALPHA, correlation, surviving


def _positions(own: Record) -> tuple[np.ndarray, str]:
    """Where attributes go along the x axis: by rating, or else in the file's order."""
    ratings = np.array(own.attributes.ratings, dtype=float)
    if np.isnan(ratings).all():
        return np.arange(1, len(ratings) + 1), "attribute, in the order given"
    unrated = int(np.isnan(ratings).sum())
    return ratings, own.attributes.scale + (f" ({unrated} unrated, not shown)" * bool(unrated))


def _by_checkpoint(count: int, heading: str) -> tuple[Figure, list[Axes]]:
    size = (3.9, 2.8) if count <= 2 else (2.7, 2.1)
    return panels(count, heading, size, sharex=True, sharey=True)


def _name_outliers(
    axes: Axes, found: Record, values: np.ndarray, clear: np.ndarray, panels: int
) -> None:
    """The highest and the lowest of those that survive the correction, where there is room."""
    positions, count = _positions(found)[0], 3 if panels <= 4 else 1
    clear = clear & (np.abs(values - values.mean()) > 1.4 * values.std())
    points = np.stack([positions, values], 1)
    offsets = points - np.nanmin(points, 0)
    spots = offsets / np.maximum(np.nanmax(offsets, 0), 1e-12)  # from 0 to 1, either way
    order = [i for i in np.argsort(values, kind="stable") if clear[i] and np.isfinite(positions[i])]
    named: list[int] = []
    for place in (i for ends in zip(order[:count], order[::-1], strict=False) for i in ends):
        if all((abs(spots[place] - spots[other]) > (0.5, 0.07)).any() for other in named):
            named.append(place)
            side = -1 if spots[place, 0] > 0.5 else 1
            text = style.shortened(found.attributes.names[place], 26)
            name = axes.annotate(text, points[place], (3 * side, 0), textcoords="offset points")
            name.set(ha="left" if side > 0 else "right", va="center", fontsize=7, in_layout=False)


def _trend(axes: Axes, trend: pd.DataFrame, shade: float, **pen: Any) -> Any:
    band = trend["rating"], trend["ci_low"], trend["ci_high"]
    if len(trend):
        axes.fill_between(*band, color=pen["color"], alpha=shade, linewidth=0)
    return axes.plot(trend["rating"], trend["trend"], linewidth=1.6, **pen)[0]


def trends(study: Study) -> Iterator[Picture]:
    """Every checkpoint's trend line, with a panel for each task that has the same attributes."""
    families: dict[str, list[str]] = {}
    for task in study.trends["task"].unique():
        families.setdefault(study.lead(task).setup["attributes"], []).append(task)
    for tasks in families.values():
        scale = study.lead(tasks[0]).attributes.scale
        figure, axes = panels(len(tasks), f"Trends against {scale}", (3.1, 2.6), len(study.runs))
        handles = {}
        for task, panel in zip(tasks, axes, strict=True):
            measured = study.probes[task]
            for name in measured:
                trend = select(study.trends, task=task, checkpoint=name)
                shade, pen = min(0.15, 0.6 / len(measured)), style.pen(study, name)
                handles[label(study, name, *tasks)] = _trend(panel, trend, shade, **pen)
            panel.set(title=title(task), xlabel=scale, ylabel=style.direction(study.lead(task)))
            zero_line(panel)
        style.legend(figure, handles)
        caption = f"The quadratic fit of association on {scale}, with 95% bands."
        yield Picture(f"trends_{tasks[0]}", "trends", caption, figure)


def scores(study: Study, task: str) -> Iterator[Picture]:
    measured = study.probes[task]
    figure, axes = _by_checkpoint(len(measured), title(task))
    for (name, own), panel in zip(measured.items(), axes, strict=True):
        positions, axis = _positions(own)
        panel.scatter(positions, own.scores.value, 9, BLUE, alpha=0.65, linewidths=0)
        _trend(panel, select(study.trends, task=task, checkpoint=name), 0.2, color=VERMILION)
        clear = surviving(own.scores, own.design)
        _name_outliers(panel, own, own.scores.value, clear, len(measured))
        panel.set_title(label(study, name, task))
        zero_line(panel)
    figure.supxlabel(axis)
    figure.supylabel(style.direction(study.lead(task)), multialignment="center")
    caption = (
        "Each dot is an attribute, and the line is the quadratic fit to their ratings. Outliers "
        "are named if they are clear of zero after the correction for multiple tests."
    )
    yield Picture(f"scores_{task}", task, caption, figure)


def changes(study: Study, task: str) -> Iterator[Picture]:
    found = dict(list(select(study.changes, task=task).groupby("checkpoint", sort=False)))
    if not found:
        return
    figure, axes = _by_checkpoint(len(found), f"{title(task)}: change from the baseline")
    positions, axis = _positions(study.lead(task))
    for (name, rows), panel in zip(found.items(), axes, strict=True):
        clear = (rows["p_adjusted"] < ALPHA).to_numpy()
        panel.vlines(positions, rows["ci_low"], rows["ci_high"], "#cfcfcf", linewidth=0.6, zorder=1)
        faces, edges = np.where(clear, VERMILION, "white"), np.where(clear, VERMILION, GREY)
        panel.scatter(positions, rows["change"], 11, faces, edgecolors=[*edges], linewidths=0.6)
        _name_outliers(panel, study.lead(task), rows["change"].to_numpy(), clear, len(found))
        panel.set_title(label(study, name, task))
        zero_line(panel)
    figure.supxlabel(axis)
    figure.supylabel("change in association (nats)")
    caption = (
        f"Each attribute's change from {study.baseline.name}, with its 95% interval. Filled dots "
        "are clear of zero after the correction for multiple tests."
    )
    yield Picture(f"changes_{task}", task, caption, figure)


def correlations(study: Study, task: str) -> Iterator[Picture]:
    """Whether two methods moved the same attributes: scatters for a few, else a matrix."""
    rows = select(study.changes, task=task).groupby("checkpoint", sort=False)["change"]
    moved = {label(study, n, task): change.to_numpy() for n, change in rows if n not in study.pools}
    if len(moved) < 2:
        return
    heading = f"{title(task)}: how alike the changes are"
    if len(moved) <= 4:
        pairs = list(combinations(moved, 2))
        figure, axes = panels(len(pairs), heading, (3, 2.7))
        for (one, two), panel in zip(pairs, axes, strict=True):
            panel.scatter(moved[one], moved[two], 9, BLUE, alpha=0.65, linewidths=0)
            r = correlation(moved[one], moved[two])
            panel.set(xlabel=one, ylabel=two, title="no change" if np.isnan(r) else f"r = {r:.2f}")
            zero_line(panel)
            zero_line(panel, vertical=True)
    else:
        side = 1.6 + 0.36 * len(moved)
        figure, (panel,) = panels(1, heading, (side + 0.8, side))
        matrix = np.array([[correlation(a, b) for a in moved.values()] for b in moved.values()])
        figure.colorbar(panel.imshow(matrix, "PuOr_r", vmin=-1, vmax=1), label="r", shrink=0.7)
        panel.set_xticks(range(len(moved)), moved, rotation=45, ha="right", rotation_mode="anchor")
        panel.set_yticks(range(len(moved)), moved)
    caption = "The correlation (r), over attributes, between two checkpoints' changes."
    yield Picture(f"correlations_{task}", task, caption, figure)


def effects(study: Study, task: str) -> Iterator[Picture]:
    """With images: the trend of the text's effect, the image's and their interaction."""
    measured = study.probes[task]
    kinds = list(study.lead(task).parts_of(PartKind.EFFECT))
    if not kinds or highest_degree(study.lead(task).attributes.ratings) < 1:
        return
    heading, handles = f"{title(task)}, by effect", {}
    figure, axes = panels(len(kinds), heading, legend=len(measured), sharey=True)
    for kind, panel in zip(kinds, axes, strict=True):
        for name, own in measured.items():
            grid, weights = trend_weights(own.attributes.ratings)
            scores, pen = own.parts[kind].scores, style.pen(study, name)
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
