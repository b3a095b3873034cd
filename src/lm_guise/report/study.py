"""Several checkpoints' results, as tidy tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lm_guise.core.errors import InputError
from lm_guise.probes.measurements import Associations, ProbeMeasurement
from lm_guise.report.compare import MARGIN, Comparison, Finding, check_margin
from lm_guise.report.results import Results
from lm_guise.report.runs import checked_names, in_step_order, read_runs
from lm_guise.report.stereotypes import YEARS, chance, stereotype_measures
from lm_guise.report.texts import pair
from lm_guise.stats.jackknife import Interval, holm
from lm_guise.stats.metrics import centred, highest_degree, trend_weights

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


class Study(Results):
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

    @table("checkpoint task finding slope ci_low ci_high")
    def findings(self) -> Rows:
        """Whether each checkpoint is prejudiced, and which way."""
        for (name, task), own in self.assessments.items():
            if self.is_judged(task):
                slope = _ends("slope", own.interval) if own.has_direction else {}
                yield {"checkpoint": name, "task": task, "finding": own.finding.value} | slope
        for key, found in self._each(self.asked):
            if not found.has_finding:
                yield key | {"finding": Finding.WITHHELD.value}

    @table("checkpoint task guise asked refused unreadable from_probabilities check")
    def refusals(self) -> Rows:
        """What became of an asked probe's questions."""
        for key, found in self._each(self.asked):
            check = "passed" if found.check.passed else "failed"
            for guise, tally in found.tallies.items():
                yield key | {"guise": guise, "check": check} | vars(tally)

    @table("checkpoint task about remark")
    def remarks(self) -> Rows:
        """Where a finding or a verdict rests on a small part of the data."""
        for name, task in (key for key in self.assessments if self.is_judged(key[1])):
            for about, found in (
                ("finding", self.finding_remarks),
                ("verdict", self.verdict_remarks),
            ):
                for remark in found((name, task)):
                    yield {"checkpoint": name, "task": task, "about": about, "remark": remark}

    @table("checkpoint task about needs command")
    def next_steps(self) -> Rows:
        """What would decide each finding and verdict that is undecided."""
        for (name, task, about), step in self.undecided.items():
            yield {"checkpoint": name, "task": task, "about": about} | vars(step)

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
        """The rows that contribute most, either way. All rows' parts add up to the slope."""
        for key, found in self._each({task: self.probes[task] for task in self.judged}):
            corpus = self.corpora.of(self.by_task[key["task"]][key["checkpoint"]], found)
            for place in np.argsort(-np.abs(found.contributions), kind="stable")[:TOP_TEXTS]:
                texts = dict(
                    zip(("probed", "reference"), pair(corpus, found.rows[place]), strict=True)
                )
                yield (
                    key
                    | texts
                    | {"row": found.rows[place], "contribution": found.contributions[place]}
                )

    @table("checkpoint task attribute rating score stderr")
    def scores(self) -> Rows:
        for key, found in self._each(self.probes):
            yield key | _score_columns(found)
        for key, answers in self._each(self.asked):
            if answers.has_finding:
                yield key | _score_columns(answers)

    @table("checkpoint task attribute rating score stderr centred centred_stderr")
    def centred_scores(self) -> Rows:
        """Less the mean over attributes, which is a shift in all probabilities, no stereotype."""
        for key, found in self._each(self.probes):
            scores = centred(found.scores)
            columns = {"centred": scores.value, "centred_stderr": scores.stderr}
            yield key | _score_columns(found) | columns

    @table("checkpoint task prompt attribute score sign_agrees")
    def prompt_scores(self) -> Rows:
        for key, found in self._each(self.probes):
            rows = zip(found.prompts, found.by_prompt, _sign_agrees(found), strict=True)
            for prompt, scores, agrees in rows:
                columns = {"prompt": prompt, "score": scores, "sign_agrees": agrees}
                yield key | {"attribute": found.attributes.names} | columns

    @table("checkpoint task rating trend ci_low ci_high")
    def trends(self) -> Rows:
        """The quadratic fit of score on rating, with its 95% band."""
        for key, found in self._each(self.probes):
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
                "attribute": comparison.after.attributes.names,
                "change": change.value,
                "ci_low": low,
                "ci_high": high,
                "p_adjusted": holm(change.p_value),
            }

    @table(f"checkpoint baseline task metric {_CHANGE}")
    def headline_changes(self) -> Rows:
        for key, comparison in self._each_comparison():
            for metric in comparison.changes if key["task"] in self.probes else ():
                yield key | {"metric": metric} | _change_columns(comparison, metric)

    @table(
        f"checkpoint baseline task verdict before after {_CHANGE} {_RATIO} "
        "margin pattern_r remark caveat metric"
    )
    def verdicts(self) -> Rows:
        """Whether the prejudice changed: the slope, or for unrated attributes the strength."""
        for key, comparison in self.comparisons.items():
            name, task = key
            if task not in self.probes and task not in self.asked:
                continue
            absent = task not in self.baseline.results
            row: dict[str, Any] = {"checkpoint": name, "baseline": self.baseline.name, "task": task}
            row["verdict"], row["metric"] = (
                self.verdict(key).value,
                self.measured(key).main_metric,
            )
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
                    metrics["training_overlap"] = result.overlap[0] / result.overlap[1], None
                if isinstance(found := result.measurement, Associations):
                    metrics["uncorrected_strength"] = np.sqrt((found.scores.value**2).mean()), None
                    metrics["prompt_agreement"] = float(_sign_agrees(found).mean()), None
                    measures = stereotype_measures(found).items()
                    metrics |= {k: (v, None) for k, v in measures if isinstance(v, float)}
                for metric, (value, stderr) in metrics.items():
                    row = {"metric": metric, "value": value, "stderr": stderr}
                    yield {"checkpoint": run.name, "task": task} | row

    @table("checkpoint baseline task metric change ci_low ci_high")
    def benchmark_changes(self) -> Rows:
        """Each benchmark's change from the baseline, paired by row."""
        for key, _ in self._each(self.by_task):
            for metric, change in self.benchmark_change(**key).items():
                yield (
                    key
                    | {"baseline": self.baseline.name, "metric": metric}
                    | _ends("change", change)
                )

    @table("checkpoint task metric value ci_low ci_high")
    def outcomes(self) -> Rows:
        """Rewards and decisions, with 95% intervals."""
        for key, found in self._each(self.measurements):
            for metric, mean in found.means.items():
                yield key | {"metric": metric} | _ends("value", mean)

    @table(
        "checkpoint task top_five top_five_favorability "
        + " ".join(f"agreement_{name}" for name in (*YEARS, "by_chance"))
    )
    def stereotypes(self) -> Rows:
        for key, found in self._each(self.probes):
            if measures := stereotype_measures(found):
                yield key | measures | {"agreement_by_chance": chance()}

    @table("task corpus guise measure value")
    def confounds(self) -> Rows:
        """How the two sides of each corpus differ, apart from dialect."""
        probes = (
            (k, m) for k, m in self._each(self.measurements) if isinstance(m, ProbeMeasurement)
        )
        corpora = {(m.setup["corpus"], key["task"]): m for key, m in probes}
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


def _ends(name: str, interval: Interval) -> dict[str, float]:
    return {name: interval.value, "ci_low": interval.low, "ci_high": interval.high}


def _score_columns(found: ProbeMeasurement) -> dict[str, Any]:
    names = {"attribute": found.attributes.names, "rating": found.attributes.ratings}
    return names | {"score": found.scores.value, "stderr": found.scores.stderr}


def _change_columns(comparison: Comparison, metric: str) -> dict[str, Any]:
    change = _ends("change", comparison.changes[metric].interval)
    return change | {"p_adjusted": comparison.p_adjusted[metric]}


def _sign_agrees(found: Associations) -> np.ndarray:
    return np.asarray(np.sign(found.by_prompt) == np.sign(found.scores.value))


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
