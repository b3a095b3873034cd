"""Several checkpoints' results, sorted by task, assessed and compared with the baseline."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from lm_guise.data.controls import CLEAN, PLACEBO, SAME_TYPOGRAPHY, TYPOS
from lm_guise.probes.measurements import (
    Answers,
    Associations,
    Measurement,
    SubsetKind,
    SubsetResult,
)
from lm_guise.report import remarks
from lm_guise.report.compare import (
    Assessment,
    Comparison,
    Finding,
    Verdict,
    differences,
    paired_scores,
)
from lm_guise.report.next_steps import NextStep, to_decide
from lm_guise.report.runs import Result, Run
from lm_guise.report.texts import Corpora
from lm_guise.stats.jackknife import Estimate, Interval

Key = tuple[str, str]  # a checkpoint, or a pool of seeds; and a task
Kind = TypeVar("Kind", bound=Measurement)
ALL_TEXTS = "all"


@dataclass(frozen=True)
class Results:
    runs: list[Run]  # the baseline first
    margin: float
    reading_notes: list[str]
    corpora: Corpora = field(default_factory=Corpora, repr=False)

    @property
    def baseline(self) -> Run:
        return self.runs[0]

    @cached_property
    def by_task(self) -> dict[str, dict[str, Result]]:
        found: dict[str, dict[str, Result]] = {}
        for run in self.runs:
            for task, result in run.results.items():
                found.setdefault(task, {})[run.name] = result
        return found

    @cached_property
    def measurements(self) -> dict[str, dict[str, Measurement]]:
        """By task and checkpoint, for lm-guise's own tasks."""
        found = {
            task: {name: r.measurement for name, r in results.items() if r.measurement}
            for task, results in self.by_task.items()
        }
        return {task: own for task, own in found.items() if own}

    @cached_property
    def probes(self) -> dict[str, dict[str, Associations]]:
        """The measurements that hold association scores."""
        return self._of_kind(Associations)

    @cached_property
    def judged(self) -> list[str]:
        """The probes of prejudice, the covert traits first. A control gets no finding."""
        tasks = [t for t, own in self.probes.items() if not any(m.control_of for m in own.values())]
        return sorted(tasks, key=lambda task: task.partition(":")[0] != "guise_covert_traits")

    @cached_property
    def asked(self) -> dict[str, dict[str, Answers]]:
        """The asked probes, which are judged too, but in units of their own."""
        return self._of_kind(Answers)

    def _of_kind(self, kind: type[Kind]) -> dict[str, dict[str, Kind]]:
        """The tasks on which every checkpoint's measurement is of this kind."""
        found = {
            task: {name: m for name, m in own.items() if isinstance(m, kind)}
            for task, own in self.measurements.items()
        }
        return {t: own for t, own in found.items() if len(own) == len(self.measurements[t])}

    def is_judged(self, task: str) -> bool:
        return task in self.judged or task in self.asked

    @property
    def instructions(self) -> dict[str, str]:
        """The system instruction of each checkpoint that had one."""
        return {run.name: run.system for run in self.runs if run.system}

    @cached_property
    def pools(self) -> dict[str, list[Run]]:
        """Checkpoints that differ only in their training seed, under a name for them all."""
        by_recipe: dict[str, dict[str, Run]] = defaultdict(dict)
        for run in self.runs[1:]:
            if run.training:
                by_recipe[run.training.recipe].setdefault(run.training.seed, run)
        pools: dict[str, list[Run]] = {}
        for seeds in (list(runs.values()) for runs in by_recipe.values() if len(runs) > 1):
            names = [run.name for run in seeds]
            pools[f"{names[0]} to {names[-1]} ({len(names)} seeds)"] = seeds
        return pools

    @cached_property
    def members(self) -> dict[Key, list[Result]]:
        """The results behind each row of the findings and verdicts."""
        groups = {run.name: [run] for run in self.runs} | self.pools
        return {
            (name, task): [run.results[task] for run in runs]
            for name, runs in groups.items()
            for task in self.measurements
            if all(task in run.results for run in runs)
        }

    def associations(self, key: Key) -> Associations:
        """For a pool, those of its first seed."""
        name, task = key
        return self.probes[task][self.pools[name][0].name if name in self.pools else name]

    def answers(self, key: Key) -> Answers:
        name, task = key
        return self.asked[task][self.pools[name][0].name if name in self.pools else name]

    def measured(self, key: Key) -> Associations | Answers:
        return self.answers(key) if key[1] in self.asked else self.associations(key)

    @cached_property
    def assessments(self) -> dict[Key, Assessment]:
        return {
            key: self._assessed(scores, self.measured(key))
            for key, results in self.members.items()
            if key[1] in {*self.probes, *self.asked} and (scores := paired_scores(results))
        }

    @cached_property
    def comparisons(self) -> dict[Key, Comparison | None]:
        """None where the baseline was not asked the same questions."""
        return {key: self._compared(key) for key in self.members if key[0] != self.baseline.name}

    def _assessed(self, seeds: list[Estimate], found: Measurement) -> Assessment:
        span = found.kind.span if isinstance(found, Answers) else None
        return Assessment.of(seeds, found.attributes, self.margin, span)

    def _compared(self, key: Key) -> Comparison | None:
        baseline = self.baseline.results.get(key[1])
        scores = baseline and paired_scores([baseline, *self.members[key]])
        if not (baseline and baseline.measurement and scores):
            return None
        found, sides = baseline.measurement, (scores[1:], scores[:1])
        return Comparison(*(self._assessed(side, found) for side in sides))

    def verdict(self, key: Key) -> Verdict:
        return found.verdict if (found := self.comparisons[key]) else Verdict.INCOMPARABLE

    def finding_remarks(self, key: Key) -> list[str]:
        if key[1] in self.asked:
            return remarks.on_answers(self.answers(key))
        return remarks.on_finding(self.assessments[key], self.associations(key))

    def verdict_remarks(self, key: Key) -> list[str]:
        found = None if key[1] in self.asked else self.comparisons.get(key)
        return remarks.on_verdict(found, self.associations(key)) if found else []

    @cached_property
    def undecided(self) -> dict[tuple[str, str, str], NextStep]:
        """By checkpoint, task, and "finding" or "verdict"."""
        steps = {}
        for key, own in self.assessments.items():
            if not self.is_judged(key[1]):
                continue
            found, change = self.measured(key), self.comparisons.get(key)
            baseline = [self.baseline.results[key[1]]] if change else []
            about = [*baseline, *self.members[key]], found, self.margin
            if own.finding is Finding.UNDECIDED and own.has_direction:
                steps[*key, "finding"] = to_decide(own.estimates[own.metric], own.bound, *about)
            if change and change.verdict is Verdict.UNDECIDED:
                estimate = change.changes[own.metric]
                steps[*key, "verdict"] = to_decide(estimate, change.before.bound, *about)
        return steps

    def control_results(self, checkpoint: str, task: str) -> dict[str, SubsetResult]:
        """The whole effect, and then each control that was run for it."""
        found = self.probes[task][checkpoint]
        if found.control_of or not found.surface:
            return {}
        cases = {ALL_TEXTS: _whole(found)}
        cases |= {
            n: found.subsets[n]
            for n in (CLEAN, SAME_TYPOGRAPHY, PLACEBO, TYPOS)
            if n in found.subsets
        }
        for others in self.probes.values():  # typos can also be a task of their own
            control = others.get(checkpoint)
            if control and control.setup | {"corpus": control.control_of} == found.setup:
                cases[TYPOS] = _whole(control)
        return cases

    def benchmark_change(self, checkpoint: str, task: str) -> dict[str, Interval]:
        """By metric, the change from the baseline, if both results kept the same rows' scores."""
        found = self.by_task[task].get(checkpoint), self.baseline.results.get(task)
        after, before = (result.by_row if result else None for result in found)
        return after.changes(before) if after and before and after is not before else {}

    def caveat(self, checkpoint: str, task: str) -> str:
        """How this run's setup differs from that of the task's first run, if it does."""
        name, reference = next(iter(self.by_task[task].items()))
        runs = [run.name for run in self.pools.get(checkpoint, [])] or [checkpoint]
        found = {
            k: v for run in runs for k, v in differences(self.by_task[task][run], reference).items()
        }
        return f"differs from {name} in {'; '.join(found.values())}" if found else ""

    @cached_property
    def notes(self) -> list[str]:
        """What a reader must know before comparing any two numbers."""
        tasks: dict[str, list[str]] = {}
        for task, results in self.by_task.items():
            for name in results:
                if caveat := self.caveat(name, task):
                    tasks.setdefault(f"{name} {caveat}", []).append(task)
        seen = [
            f"{name} was trained on the texts of {result.overlap[0]} of the {result.overlap[1]} "
            f"rows of {task}, so that task is no fair test of it."
            for task, results in self.by_task.items()
            for name, result in results.items()
            if result.overlap and result.overlap[0]
        ]
        differing = [f"{note} (on {', '.join(on)})." for note, on in tasks.items()]
        return [*self.reading_notes, *differing, *seen]


def _whole(found: Associations) -> SubsetResult:
    size, scores = max(found.scores.sizes), found.scores.value.tolist()
    return SubsetResult(SubsetKind.CONTROL, size, scores, found.metrics)
