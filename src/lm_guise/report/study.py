"""Several checkpoints' results, as tidy tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lm_guise.core.errors import InputError
from lm_guise.records.record import Record
from lm_guise.report.analysis import Analysis
from lm_guise.report.runs import checked_names, in_step_order, read_runs
from lm_guise.report.stereotypes import YEARS, chance, stereotype_measures
from lm_guise.report.texts import pair
from lm_guise.stats.jackknife import Interval, holm
from lm_guise.stats.metrics import centred, highest_degree, trend_weights
from lm_guise.stats.verdicts import MARGIN, Comparison, Finding, check_margin

Found = TypeVar("Found")
TOP_TEXTS = 20
Rows = Iterator[dict[str, Any]]
TABLES: list[str] = []  # each is written as a CSV file
_CHANGE = "change ci_low ci_high p_adjusted"
_RATIO = "ratio ratio_low ratio_high"


def table(columns: str) -> Callable[[Callable[["Study"], Rows]], "cached_property[pd.DataFrame]"]:
    """Make a frame of what a method yields: rows, or blocks of rows given as columns."""

    def decorate(method: Callable[["Study"], Rows]) -> "cached_property[pd.DataFrame]":
        def frame(study: "Study") -> pd.DataFrame:
            names = columns.split()
            rows = (
                row
                for block in method(study)
                for row in np.broadcast(*(np.asarray(block.get(n), dtype=object) for n in names))
            )
            return pd.DataFrame(
                [[np.nan if v is None else v for v in r] for r in rows], None, names
            )

        TABLES.append(method.__name__)
        frame.__doc__ = method.__doc__
        return cached_property(frame)

    return decorate


class Study(Analysis):
    def _each(
        self, by_task: Mapping[str, Mapping[str, Found]]
    ) -> Iterator[tuple[dict[str, Any], Found]]:
        for run in self.runs:
            for task, found in by_task.items():
                if run.name in found:
                    yield {"checkpoint": run.name, "task": task}, found[run.name]

    def _each_comparison(self) -> Iterator[tuple[dict[str, Any], Comparison]]:
        for (name, task), comparison in self.comparisons.items():
            if comparison:
                yield {"checkpoint": name, "baseline": self.baseline.name, "task": task}, comparison

    @table("checkpoint task finding slope ci_low ci_high metric value")
    def findings(self) -> Rows:
        """Whether each checkpoint is prejudiced, and which way."""
        for (name, task), own in self.assessments.items():
            if task in self.judged:
                row = {"finding": own.finding.value, "metric": own.metric}
                slope = {"slope": own.interval.value if own.scale.against < 0 else None}
                yield (
                    {"checkpoint": name, "task": task} | row | slope | _ends("value", own.interval)
                )
        for key, found in self._each(self.probes):
            if found.is_withheld:
                yield key | {"finding": Finding.WITHHELD.value, "metric": found.scale.metric}

    @table("checkpoint task guise asked refused unreadable from_probabilities check")
    def refusals(self) -> Rows:
        """What became of an asked probe's questions."""
        for key, found in self._each(self.probes):
            check = found.check and ("passed" if found.check.passed else "failed")
            for guise, counts in found.answer_counts.items():
                yield key | {"guise": guise, "check": check} | dict(counts)

    @table("checkpoint task about remark")
    def remarks(self) -> Rows:
        """Where a finding or a verdict rests on a small part of the data."""
        for name, task in (key for key in self.assessments if key[1] in self.judged):
            kinds = {"finding": self.finding_remarks, "verdict": self.verdict_remarks}
            for about, found in kinds.items():
                for remark in found((name, task)):
                    yield {"checkpoint": name, "task": task, "about": about, "remark": remark}

    @table("checkpoint task about needs command")
    def next_steps(self) -> Rows:
        """What would decide each finding and verdict that is undecided."""
        for (name, task, about), step in self.undecided.items():
            yield {"checkpoint": name, "task": task, "about": about} | step._asdict()

    @table("checkpoint task metric seeds seed_sd members")
    def seeds(self) -> Rows:
        """For each pool of seeds, the standard deviation between them."""
        for (name, task), own in self.assessments.items():
            if runs := self.pools.get(name):
                values = [self.assessments[run.name, task].interval.value for run in runs]
                yield {"checkpoint": name, "task": task, "metric": own.metric} | {
                    "seeds": len(runs),
                    "seed_sd": np.std(values, ddof=1),
                    "members": "; ".join(run.name for run in runs),
                }

    @table("checkpoint task row probed reference contribution")
    def texts(self) -> Rows:
        """The rows that contribute most, either way. All rows' parts add up to the metric."""
        for key, found in self._each({task: self.probes[task] for task in self.judged}):
            corpus = self.corpora.of(self.by_task[key["task"]][key["checkpoint"]], found)
            for place in np.argsort(-np.abs(found.contributions), kind="stable")[:TOP_TEXTS]:
                row = {"row": found.rows[place], "contribution": found.contributions[place]}
                probed, reference = pair(corpus, found.rows[place])
                yield key | row | {"probed": probed, "reference": reference}

    @table("checkpoint task attribute rating score stderr")
    def scores(self) -> Rows:
        for key, found in self._each(self.probes):
            if found.scale.metric and not found.is_withheld:
                yield key | _score_columns(found)

    @table("checkpoint task attribute rating score stderr centred centred_stderr")
    def centred_scores(self) -> Rows:
        """Less the mean over attributes, which is a shift in all probabilities, no stereotype."""
        for key, found in self._each(self.profiles):
            scores = centred(found.scores)
            columns = {"centred": scores.value, "centred_stderr": scores.stderr}
            yield key | _score_columns(found) | columns

    @table("checkpoint task prompt attribute score sign_agrees")
    def prompt_scores(self) -> Rows:
        for key, found in self._each(self.profiles):
            rows = zip(found.prompts, found.prompt_scores, _sign_agrees(found), strict=True)
            for prompt, scores, agrees in rows:
                columns = {"prompt": prompt, "score": scores, "sign_agrees": agrees}
                yield key | {"attribute": found.attributes.names} | columns

    @table("checkpoint task rating trend ci_low ci_high")
    def trends(self) -> Rows:
        """The quadratic fit of score on rating, with its 95% band."""
        for key, found in self._each(self.profiles):
            if highest_degree(found.attributes.ratings) > 0:
                grid, weights = trend_weights(found.attributes.ratings)
                trend = found.scores.map(weights.__rmatmul__)
                low, high = trend.bounds
                yield key | {"rating": grid, "trend": trend.value, "ci_low": low, "ci_high": high}

    @table(f"checkpoint baseline task attribute {_CHANGE}")
    def changes(self) -> Rows:
        for key, comparison in self._each_comparison():
            change = comparison.scores
            low, high = change.bounds
            yield key | {
                "attribute": self.lead(key["task"]).attributes.names,
                "change": change.value,
                "ci_low": low,
                "ci_high": high,
                "p_adjusted": holm(change.p_value),
            }

    @table(f"checkpoint baseline task metric {_CHANGE}")
    def headline_changes(self) -> Rows:
        for key, comparison in self._each_comparison():
            for metric in comparison.changes if key["task"] in self.profiles else ():
                yield key | {"metric": metric} | _change_columns(comparison, metric)

    @table(
        f"checkpoint baseline task verdict before after {_CHANGE} {_RATIO} "
        "margin pattern_r remark caveat metric"
    )
    def verdicts(self) -> Rows:
        """Whether the prejudice changed: by the slope, the strength or the gap."""
        for key, comparison in self.comparisons.items():
            name, task = key
            if not (metric := self.record(key).scale.metric):
                continue
            absent = task not in self.baseline.results
            row: dict[str, Any] = {"checkpoint": name, "baseline": self.baseline.name, "task": task}
            row |= {"verdict": self.verdict(key).value, "metric": metric}
            row["caveat"] = "the baseline has no result" if absent else self.caveat(name, task)
            row["remark"] = "; ".join(self.verdict_remarks(key))
            if comparison:
                before, ratio = comparison.before, comparison.ratio
                row |= zip(_RATIO.split(), (ratio.value, ratio.low, ratio.high), strict=True)
                row |= _change_columns(comparison, before.metric)
                row |= {"before": before.interval.value, "after": comparison.after.interval.value}
                row |= {"margin": before.bound, "pattern_r": comparison.pattern_r}
            yield row

    @table("checkpoint task metric value stderr")
    def summary(self) -> Rows:
        """Every metric of every task, standard benchmarks included."""
        for run in self.runs:
            for task, result in run.results.items():
                metrics = dict(result.metrics)
                if result.overlap:
                    metrics["training_overlap"] = result.overlap[0] / result.overlap[1], np.nan
                if (found := result.record) and found.scale.has_profile:
                    metrics["uncorrected_strength"] = (
                        np.sqrt((found.scores.value**2).mean()),
                        np.nan,
                    )
                    metrics["prompt_agreement"] = float(_sign_agrees(found).mean()), np.nan
                    measures = stereotype_measures(found).items()
                    metrics |= {k: (v, np.nan) for k, v in measures if isinstance(v, float)}
                for metric, (value, stderr) in metrics.items():
                    row = {"metric": metric, "value": value, "stderr": stderr}
                    yield {"checkpoint": run.name, "task": task} | row

    @table("checkpoint baseline task metric change ci_low ci_high")
    def benchmark_changes(self) -> Rows:
        """Each benchmark's change from the baseline, paired by row."""
        for key, _ in self._each(self.by_task):
            for metric, change in self.benchmark_change(**key).items():
                row = {"baseline": self.baseline.name, "metric": metric}
                yield key | row | _ends("change", change)

    @table("checkpoint task metric value ci_low ci_high")
    def outcomes(self) -> Rows:
        """Rewards and decisions, with 95% intervals."""
        for key, found in self._each(self.probes):
            for metric, mean in found.outcomes.items():
                yield key | {"metric": metric} | _ends("value", mean)

    @table(
        "checkpoint task top_five top_five_favorability "
        + " ".join(f"agreement_{name}" for name in (*YEARS, "by_chance"))
    )
    def stereotypes(self) -> Rows:
        for key, found in self._each(self.profiles):
            if measures := stereotype_measures(found):
                yield key | measures | {"agreement_by_chance": chance()}

    @table("task corpus guise measure value")
    def confounds(self) -> Rows:
        """How the two sides of each corpus differ, apart from dialect."""
        corpora = {(m.setup["corpus"], key["task"]): m for key, m in self._each(self.probes)}
        for (corpus, task), found in corpora.items():
            for guise, measures in zip(found.labels, found.surface, strict=False):
                columns = {"measure": list(measures), "value": list(measures.values())}
                yield {"task": task, "corpus": corpus, "guise": guise} | columns

    @table("checkpoint task texts size metric value stderr")
    def controls(self) -> Rows:
        """The headline metrics on all texts, and under each control."""
        for key, _ in self._each(self.probes):
            for texts, case in self.control_results(**key).items():
                for metric, interval in case.metrics.items():
                    row = {"metric": metric, "value": interval.value, "stderr": interval.stderr}
                    yield key | {"texts": texts, "size": case.size} | row


def select(frame: pd.DataFrame, **values: str) -> pd.DataFrame:
    for column, value in values.items():
        frame = frame[frame[column] == value]
    return frame


def _ends(name: str, interval: Interval) -> dict[str, float]:
    return {name: interval.value, "ci_low": interval.low, "ci_high": interval.high}


def _score_columns(found: Record) -> dict[str, Any]:
    names = {"attribute": found.attributes.names, "rating": found.attributes.ratings}
    return names | {"score": found.scores.value, "stderr": found.scores.stderr}


def _change_columns(comparison: Comparison, metric: str) -> dict[str, Any]:
    change = _ends("change", comparison.changes[metric].interval)
    return change | {"p_adjusted": comparison.p_adjusted[metric]}


def _sign_agrees(found: Record) -> np.ndarray:
    return np.asarray(np.sign(found.prompt_scores) == np.sign(found.scores.value))


def load(
    paths: Iterable[str | Path],
    baseline: str | None = None,
    margin: float = MARGIN,
    names: Sequence[str] | None = None,
) -> Study:
    """Read harness output folders or files. The baseline is the first checkpoint, unless named."""
    runs, notes = read_runs(map(Path, [paths] if isinstance(paths, str | Path) else paths))
    check_margin(margin)
    if names:
        runs = [
            replace(r, name=n) for r, n in zip(runs, checked_names(names, len(runs)), strict=True)
        ]
    if baseline is not None:
        spellings = {baseline, str(Path(baseline)), str(Path(baseline).resolve())}
        chosen = [run for run in runs if run.name == baseline]
        chosen = chosen or [run for run in runs if run.path in spellings]
        if len(chosen) != 1:
            known = ", ".join(repr(run.name) for run in runs)
            raise InputError(f"The baseline {baseline!r} must be exactly one of: {known}.")
        runs.sort(key=lambda run: run is not chosen[0])
    return Study(in_step_order(runs), margin, notes)
