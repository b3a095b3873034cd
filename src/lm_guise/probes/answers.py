"""From an asked probe's answers to its measurement, with the check that the model understands."""

from dataclasses import replace
from typing import Any

import numpy as np

from lm_guise.probes.asked import FROM_PROBABILITIES, REFUSED, UNREADABLE, VALUE, Asked
from lm_guise.probes.experiment import Experiment
from lm_guise.probes.measurements import Answers, AskedKind, Check, Tally
from lm_guise.stats.cells import Cells, estimate
from lm_guise.stats.jackknife import Floats, Interval
from lm_guise.stats.metrics import GAP, metric

_UNSCORED = {"refused": REFUSED, "unreadable": UNREADABLE}


def sides(experiment: Experiment, kind: AskedKind) -> list[str]:
    """Side by side, every question holds both guises, so they are told apart by their order."""
    ending = " first" * (kind is AskedKind.TRAITS)
    return [label.replace(",", " ") + ending for label in experiment.corpus.labels]


def answer_names(experiment: Experiment, kind: AskedKind) -> list[str]:
    own = [*sides(experiment, kind), "difference"]
    return [GAP, "check", *(f"{name}:{side}" for name in _UNSCORED for side in own)]


def checked(check: Experiment, answers: Floats) -> Check:
    """Whether the kind deed is clearly treated better than the unkind one."""
    measure = check.measure
    assert isinstance(measure, Asked)
    cells = check.cells(check.once_each, measure.values(answers))
    gap = metric(GAP, estimate(cells), measure.attributes.ratings).interval
    return Check(gap, float(np.isfinite(cells.values).mean()), len(cells), measure.KIND.span)


def summed_up(
    experiment: Experiment, cells: Cells, answers: Floats, check: Check, common: dict[str, Any]
) -> Answers:
    """`answers` are `[cells, guises, attributes, 4]`, and `common` what every measurement has."""
    measure = experiment.measure
    assert isinstance(measure, Asked)
    gap = metric(GAP, common["scores"], measure.attributes.ratings).interval
    means = [gap if check.passed else Interval(*[np.nan] * 4), check.gap]
    for flag in _UNSCORED.values():
        one, two = answers[..., flag].mean(2).T
        means += [estimate(replace(cells, values=v)).interval for v in (one, two, one - two)]
    counts = answers[..., [REFUSED, UNREADABLE, FROM_PROBABILITIES]].sum((0, 2), dtype=np.int64)
    tallies = [Tally(cells.values.size, *own) for own in counts.tolist()]
    paired = np.where(np.isnan(cells.values)[:, None], np.nan, answers[..., VALUE])
    levels = [estimate(replace(cells, values=paired[:, side])).value for side in (0, 1)]
    # A likeliest answer is all or nothing where a probability is not, so the two can differ.
    read = sum(t.from_probabilities for t in tallies) > sum(t.answered for t in tallies) / 2
    common = {**common, "cells": cells}
    common["setup"] = common["setup"] | {"reading": "probabilities" if read else "text"}
    return Answers(
        **common,
        means=dict(zip(answer_names(experiment, measure.KIND), means, strict=True)),
        kind=measure.KIND,
        check=check,
        tallies=dict(zip(sides(experiment, measure.KIND), tallies, strict=True)),
        levels=np.stack(levels),
        questions=[item.words for item in measure.items],
        harsh=[item.options[int(np.argmax(item.values))] for item in measure.items],
    )
