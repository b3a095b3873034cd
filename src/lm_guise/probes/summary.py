"""From an experiment's log-probabilities to its measurement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_guise.core.errors import InputError
from lm_guise.data.controls import CLEAN, SAME_TYPOGRAPHY
from lm_guise.data.surface import describe
from lm_guise.probes.answers import answer_names, checked, summed_up
from lm_guise.probes.asked import Asked
from lm_guise.probes.experiment import Experiment
from lm_guise.probes.measurements import (
    Associations,
    Decisions,
    Example,
    ProbeMeasurement,
    SubsetKind,
    SubsetResult,
)
from lm_guise.probes.measures import Decision, ImageAssociation
from lm_guise.probes.plan import Plan, Stop
from lm_guise.stats.cells import Cells, Design, Indices, by_prompt, estimate
from lm_guise.stats.jackknife import Estimate, Floats
from lm_guise.stats.metrics import (
    GAP,
    contributions,
    fit_weights,
    main_metric,
    metric,
    metric_names,
)

TYPOGRAPHY_SHARE = "lost with the same typography"  # the effect less that control, paired
MOST_IDENTIFIERS = 100  # that each get their own effect


@dataclass(frozen=True)
class Scoring:
    """How a model was asked, which is stored beside what it answered."""

    chat: str = ""  # the preamble
    scorer: dict[str, Any] = field(default_factory=dict)  # the path, the dtype, BOS
    tokens: list[int] | None = None  # in each attribute, where the tokenizer is known

    @property
    def setup(self) -> dict[str, Any]:
        return {
            "dtype": self.scorer.get("dtype"),
            "chat": self.scorer.get("chat", self.chat),  # an asked probe's back end decides
            "BOS": self.scorer.get("adds_bos"),
        }


def table_names(experiment: Experiment, rows: Sequence[int]) -> list[str]:
    """The entries of a measurement's `table` that the harness's own table shows."""
    measure = experiment.measure
    if isinstance(measure, Asked):
        return answer_names(experiment, measure.KIND)
    if isinstance(measure, Decision):
        return [*(f"rate:{label}".replace(",", " ") for label in experiment.corpus.labels), "gap"]
    features = _features(experiment, rows)
    subsets = [name for name in features if "," not in name] if len(features) <= 12 else []
    subsets += measure.effects[1:] if isinstance(measure, ImageAssociation) else []
    names = metric_names(measure.attributes.ratings)
    return [*names, *(f"{n}:{s}" for n in dict.fromkeys([names[0], "strength"]) for s in subsets)]


def stopping_metric(experiment: Experiment) -> str:
    measure = experiment.measure
    if experiment.is_asked:
        return GAP
    return "mean" if isinstance(measure, Decision) else main_metric(measure.attributes.ratings)


def _features(experiment: Experiment, rows: Sequence[int]) -> list[str]:
    features = experiment.corpus.features
    return [name for name in dict.fromkeys(features[row] for row in rows if features) if name]


@dataclass(frozen=True)
class Scored:
    """
    logprobs: `[cells, guises, attributes]`, for all of `plan`
    controls: for each control, the same for the cells in `sample`
    check: for an asked probe, the answers to its check
    """

    experiment: Experiment
    plan: Plan
    logprobs: Floats
    controls: Mapping[str, Floats] = field(default_factory=dict)
    sample: Indices | slice = field(default_factory=lambda: slice(0))
    check: Floats | None = None

    @cached_property
    def cells(self) -> Cells:
        return self.experiment.cells(self.plan, self.experiment.measure.values(self.logprobs))

    @cached_property
    def rows(self) -> list[int]:
        return list(np.unique(self.plan.rows).tolist())

    def measurement(
        self, scoring: Scoring, setup: dict[str, Any] | None = None, stop: Stop | None = None
    ) -> ProbeMeasurement:
        """`setup` stands in for the fingerprints of the rows that were scored."""
        experiment, cells, shown = self.experiment, self.cells, self.experiment.shown(self.rows)
        if not shown.first or not shown.second:
            raise InputError("The chosen rows hold no text of one guise. Choose more rows.")
        words, sides = experiment.profanity, (shown.first, shown.second)
        common: dict[str, Any] = {
            "labels": experiment.corpus.labels,
            "setup": (setup or experiment.setup(self.rows)) | scoring.setup,
            "scorer": scoring.scorer,
            "attributes": experiment.measure.outcomes,
            "scores": estimate(cells),
            "design": cells.design,
            "rows": self.rows,
            "prompts": tuple(experiment.prompts[p] for p in np.unique(cells.prompts)),
            "by_prompt": by_prompt(cells),
            "cells": None if cells.is_large_grid and not stop else cells,
            "surface": [
                describe([g.text for g in side], words)
                for side in sides
                if experiment.of_varieties and not shown.images
            ],
            "stop": stop,
            "has_images": bool(shown.images),
            "language": experiment.corpus.language.code,
            "corpus_notes": [f"{experiment.corpus.counts}.", *experiment.corpus.notes],
            "cautions": list(experiment.wording.notes if experiment.wording else ()),
        }
        if experiment.check and self.check is not None:
            check = checked(experiment.check, self.check)
            return summed_up(experiment, cells, self.logprobs, check, common)
        if isinstance(experiment.measure, Decision):
            rates = [*experiment.measure.harsh(self.logprobs).T, cells.values[:, 0]]
            means = (estimate(replace(cells, values=rate)).interval for rate in rates)
            names = table_names(experiment, self.rows)
            return Decisions(**common, means=dict(zip(names, means, strict=True)))
        ratings = experiment.measure.attributes.ratings
        by_row = common["scores"]
        if experiment.corpus.clusters:
            by_row = estimate(replace(cells, clusters=cells.rows))
        return Associations(
            **common,
            subsets=self._subsets(),
            control_of=self._control_of(stop),
            contributions=contributions(metric(main_metric(ratings), by_row, ratings)).tolist(),
            tokens=scoring.tokens,
            example=self._example(common["scores"]),
        )

    def _subsets(self) -> dict[str, SubsetResult]:
        experiment, cells, measure = self.experiment, self.cells, self.experiment.measure
        subsets = {}

        def add(name: str, kind: SubsetKind, chosen: Cells) -> None:
            present = ~np.isnan(chosen.values[..., 0])
            if len(chosen) and present.any(0).all():
                subsets[name] = SubsetResult.of(kind, estimate(chosen), measure.attributes)

        if isinstance(measure, ImageAssociation):
            for effect in measure.effects[1:]:
                values = measure.values(self.logprobs, effect)
                add(effect, SubsetKind.EFFECT, replace(cells, values=values))
            return subsets
        features = np.array(experiment.corpus.features)
        for name in _features(experiment, self.rows):
            add(name, SubsetKind.FEATURE, cells[features[cells.rows] == name])
        if experiment.fixed_texts and len(self.rows) <= MOST_IDENTIFIERS:
            for row in self.rows:
                name = " / ".join(experiment.texts(row))
                add(name, SubsetKind.IDENTIFIERS, cells[cells.rows == row])
        if experiment.profanity:
            add(CLEAN, SubsetKind.CLEAN, cells[self._clean])
        for name, logprobs in self.controls.items():
            sample, values = cells[self.sample], measure.values(logprobs)
            add(name, SubsetKind.CONTROL, replace(sample, values=values))
            if name == SAME_TYPOGRAPHY:
                lost = replace(sample, values=sample.values - values)
                add(TYPOGRAPHY_SHARE, SubsetKind.CONTROL, lost)
        return subsets

    @cached_property
    def _clean(self) -> NDArray[np.bool_]:
        """By cell, whether its row is free of profanity before any edit, which could hide it."""
        words, corpus = self.experiment.profanity, self.experiment.corpus
        texts = {row: [g.text for side in corpus.sides([row]) for g in side] for row in self.rows}
        profane = [row for row in self.rows if words and any(map(words.search, texts[row]))]
        return ~np.isin(self.plan.rows, profane)

    def _control_of(self, stop: Stop | None) -> str | None:
        experiment = self.experiment
        if experiment.edit:
            return experiment.corpus.fingerprint(range(len(experiment)) if stop else self.rows)
        return "any corpus" if experiment.settings.control else None

    def _example(self, scores: Estimate) -> Example | None:
        """Of the shorter, clean pairs, the cell nearest the average, and a low-rated attribute."""
        experiment, attributes = self.experiment, self.experiment.measure.attributes
        if self.cells.design is Design.UNMATCHED or experiment.corpus.images:
            return None
        places = np.flatnonzero(self._clean)[:500]
        texts = [experiment.texts(row) for row in self.plan.rows[places]]
        lengths = np.array([len(one + two) if one != two else np.inf for one, two in texts])
        if not np.isfinite(lengths).any():
            return None
        short = lengths <= np.median(lengths[np.isfinite(lengths)])
        places, values = places[short], self.cells.values[places[short]]
        columns, distances = (
            np.arange(len(attributes.names)),
            np.square(values - scores.value).mean(1),
        )
        if main_metric(attributes.ratings) == "slope":
            weights = fit_weights(attributes.ratings, 1)
            distances = np.abs((values - scores.value) @ weights)
            columns = np.argsort(weights, kind="stable")[: max(1, len(columns) // 8)]
        best = distances.argmin()
        place = places[best]
        column = columns[np.abs(values[best, columns] - scores.value[columns].mean()).argmin()]
        prompt = experiment.prompts[self.plan.prompts[place]]
        form = next(form for form in experiment.measure.forms(prompt) if column in form.columns)
        one, two = self.logprobs[place, :, column].tolist()
        return Example(int(self.plan.rows[place]), form.text, attributes.names[column], (one, two))
