"""A probe in an audit: the paper's protocol, or a rotation that stops at a precision."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from lm_eval.evaluator_utils import get_sample_size

from lm_guise.auditing.folder import Folder, Json
from lm_guise.auditing.jobs import Job, overlap
from lm_guise.auditing.options import Options
from lm_guise.auditing.session import Session, expect
from lm_guise.core.errors import InputError
from lm_guise.data.controls import controls
from lm_guise.data.overlap import digest, trained_digests
from lm_guise.harness.loading import overlong
from lm_guise.harness.task import ProbeTask, identity, table_entry
from lm_guise.models.checkpoints import LoadedModel, Subject
from lm_guise.models.served.model import ServedModel
from lm_guise.probes.answers import checked
from lm_guise.probes.asked import Asked
from lm_guise.probes.experiment import Experiment
from lm_guise.probes.measurements import ProbeMeasurement
from lm_guise.probes.measures import Association
from lm_guise.probes.plan import (
    FIRST_LOOK,
    Plan,
    Reason,
    Stop,
    every_cell,
    prompt_rotation,
    rotation,
)
from lm_guise.probes.summary import Scored, Scoring, stopping_metric, table_names
from lm_guise.stats.cells import Design, Indices, answered_by_all, estimate
from lm_guise.stats.jackknife import Estimate, Floats
from lm_guise.stats.metrics import change, level, metric

logger = logging.getLogger(__name__)
PRECISION = 0.012  # for the bundled traits; other ratings get it in proportion to their spread
TRAITS_SPREAD = 1.03  # the standard deviation of their favorability, rounded up
USUAL_CELLS = 384  # a guess, for the progress bar and the dry run


class ProbeJob(Job):
    experiment: Experiment

    def __init__(self, task: ProbeTask, identity: object, options: Options, folder: Folder) -> None:
        super().__init__(task.experiment.name, identity, options, folder)
        self.task = task
        self.pace: dict[Subject, float | None] = {}  # seconds a score
        self.checks: dict[Subject, Floats] = {}  # of an asked probe: the answers to its check
        self.check = [(own, own.once_each) for own in [self.experiment.check] if own]

    def run_check(self, session: Session) -> None:
        if self.check and session.subject not in self.checks:
            self.checks[session.subject] = session.logprobs(*self.check[0])

    def work(self) -> list[list[tuple[Experiment, Plan]]]:
        """What one checkpoint is scored on: at least, usually, and at most."""
        raise NotImplementedError

    def expected_scores(self) -> int:
        usual = sum(len(plan) * experiment.scores_per_cell for experiment, plan in self.work()[1])
        return len(self.waiting) * usual

    def write_measurement(self, subject: Subject, found: ProbeMeasurement) -> None:
        """As the harness would have written it."""
        task, table = self.task, dict[str, float | str]()
        task.names = table_names(self.experiment, found.rows)
        for name in task.names:
            table[f"{name},none"] = table_entry(found.table[name].value)
            table[f"{name}_stderr,none"] = table_entry(found.table[name].stderr)
        by_task: Json = {
            "results": table,
            "configs": task.config_with(found),
            "versions": task.VERSION,
            "n-shot": 0,
            "higher_is_better": task.higher_is_better(),
            "n-samples": {"original": len(self.experiment), "effective": len(found.rows)},
        }
        texts = [self.experiment.texts(row) for row in found.rows]
        results = {key: {task.task_name: value} for key, value in by_task.items()} | {
            "config": {
                "model": "served" if isinstance(subject, ServedModel) else "hf-tree",
                "model_dtype": found.scorer["dtype"],
            },
            "training_overlap": overlap(subject, texts),
            "audit": {
                "flags": self.options.flags,
                "server_flags": subject.flags if isinstance(subject, ServedModel) else (),
                "metadata": self.options.metadata,
                "in_memory": isinstance(subject, LoadedModel),
                "seconds_per_score": self.pace[subject],
            },
        }
        self.write(subject, results)


class GridJob(ProbeJob):
    """The paper's protocol: every row, or the first `limit`, in each of the task's prompts."""

    def __init__(self, task: ProbeTask, options: Options, folder: Folder) -> None:
        self.experiment = task.experiment
        rows = list(range(len(task.experiment)))[: get_sample_size(task, options.limit)]
        self.plan = every_cell(rows, len(task.experiment.prompts))
        super().__init__(task, task.identity(rows), options, folder)

    def work(self) -> list[list[tuple[Experiment, Plan]]]:
        return [[(self.experiment, self.plan), *self.check]] * 3

    def advance(self, session: Session) -> None:
        experiment, subject = self.experiment, session.subject
        self.run_check(session)
        logprobs = session.logprobs(experiment, self.plan)
        scored = Scored(experiment, self.plan, logprobs, check=self.checks.get(subject))
        self.pace[subject] = session.seconds_per_score(experiment)
        self.write_measurement(subject, scored.measurement(session.scoring(experiment)))
        self.waiting.remove(subject)


class RotationJob(ProbeJob):
    """Scores the plan's first `size` cells for every checkpoint, and raises `size` as needed.

    Only the width of an interval is looked at, never where it lies.
    """

    def __init__(self, task: ProbeTask, options: Options, folder: Folder) -> None:
        experiment = self.experiment = task.experiment.for_rotation()
        settings, every_row = experiment.settings, range(len(experiment))
        self.metric, self.ratings = stopping_metric(experiment), experiment.measure.outcomes.ratings
        self.precision = options.precision or settings.precision or self._default_precision()
        of_dialect = type(experiment.measure) is Association and not settings.typos
        of_dialect &= experiment.measure.design is Design.MATCHED and experiment.of_varieties
        edits = (
            controls(experiment.corpus.language, settings.typo_seed)
            if of_dialect and settings.run_controls
            else {}
        )
        self.controls = {name: replace(experiment, edit=edit) for name, edit in edits.items()}
        self.setup = experiment.setup(every_row) | {"seed": options.seed}
        plan = ["rotation", options.seed, list(edits), settings.typo_seed, experiment.fixed_texts]
        super().__init__(task, [identity(experiment, every_row), plan], options, folder)
        self.size = 0
        self.logprobs: dict[Subject, Floats] = {}
        self.controlled: dict[Subject, dict[str, Floats]] = {}
        self.scorings: dict[Subject, Scoring] = {}

    def _default_precision(self) -> float:
        if isinstance(self.experiment.measure, Asked):
            return PRECISION * self.experiment.measure.KIND.span
        if self.metric != "slope":
            return PRECISION
        spread = np.std([rating for rating in self.ratings if rating is not None])
        return float(f"{PRECISION * TRAITS_SPREAD / spread:.2g}")

    def begin(self, subjects: Sequence[Subject], least: int = 0) -> None:
        """The first of `subjects` is the baseline. `least` cells are what earlier results have."""
        self.subjects, self.waiting = list(subjects), list(subjects)
        experiment, seed, count = self.experiment, self.options.seed, len(self.experiment.prompts)
        if experiment.fixed_texts:
            self.plan, self.left_out = prompt_rotation(len(experiment), count, seed), 0
        else:
            usable = self._unseen_rows()
            self.plan = rotation(experiment.clusters, count, seed, usable)
            self.left_out = int((~usable).sum())
        self.size = self.plan.look(least)
        self.sample = self._control_sample()
        self.expected = dict.fromkeys(subjects, self.plan.look(max(least, USUAL_CELLS)))

    def _control_sample(self) -> Indices:
        """Cells from all over the first look. An edit can add tokens, so not every row fits."""
        first = self.plan.look(0)
        sample = np.linspace(0, first - 1, min(first, FIRST_LOOK)).astype(np.int64)
        rows, both = self.plan.rows[sample], product(self.subjects, self.controls.values())
        unfit = {row for pair in both for row, _ in overlong(*pair, np.unique(rows).tolist())}
        if unfit:
            logger.warning(
                "%s: %d rows are too long for the controls, which leave them out.",
                self.name,
                len(unfit),
            )
        if unfit == {*rows}:
            self.controls = {}
        return np.asarray(sample[~np.isin(rows, list(unfit))])

    def _unseen_rows(self) -> np.ndarray:
        corpus, usable = self.experiment.corpus, np.ones(len(self.experiment), bool)
        trained = {d for s in self.subjects for d in trained_digests(Path(s.name)) or ()}
        for side in (corpus.first, corpus.second) if trained else ():
            usable &= [digest(guise.text) not in trained for guise in side]
        if not usable.any():
            raise InputError(
                f"Every row of {self.name} holds a text that a checkpoint was trained on, so none "
                "is a fair test. Give other `--pairs`, or `--full` to score them all the same."
            )
        return usable

    def work(self) -> list[list[tuple[Experiment, Plan]]]:
        sizes = self.size, self.plan.look(max(self.size, USUAL_CELLS)), len(self.plan)
        checks = [(control, self.plan[self.sample]) for control in self.controls.values()]
        return [[(self.experiment, self.plan[:size]), *checks, *self.check] for size in sizes]

    def advance(self, session: Session) -> None:
        subject = session.subject
        self.run_check(session)
        self._catch_up(session)
        while (
            self.size < len(self.plan)
            and self._counts(subject)
            and not self._stderr(subject) <= self.precision
        ):
            self.size = self.plan.look(self.size + 1)
            self._catch_up(session)
        if subject not in self.controlled:
            self.controlled[subject] = {
                name: session.logprobs(control, self.plan[self.sample])
                for name, control in self.controls.items()
            }
        self.scorings[subject] = session.scoring(self.experiment)
        self.pace[subject] = session.seconds_per_score(self.experiment)
        if not self._behind() and (widest := self._widest_change()) > self.precision:
            # All must be loaded again, so go as far at once as the error suggests.
            self.size = self.plan.look(self.size * min(2, (widest / self.precision) ** 2))
            if self.size > len(self.logprobs[subject]):
                return self.advance(session)
        self.waiting = self._behind()
        if not self.waiting:
            self._finish(session)
        return None

    def _behind(self) -> list[Subject]:
        return [s for s in self.subjects if len(self.logprobs.get(s, ())) < self.size]

    def _catch_up(self, session: Session) -> None:
        subject, had = session.subject, self.logprobs.get(session.subject)
        self._expect(session, max(self.size, self.expected[subject]))
        new = session.logprobs(
            self.experiment, self.plan[0 if had is None else len(had) : self.size]
        )
        self.logprobs[subject] = new if had is None else np.concatenate([had, new])

    def _expect(self, session: Session, cells: int) -> None:
        more = sum(cells - expected for expected in self.expected.values())
        expect(session.bar, more * self.experiment.scores_per_cell)
        self.expected = dict.fromkeys(self.subjects, cells)

    def _scored(self, subject: Subject) -> Scored:
        checks = self.controlled.get(subject, {})
        return Scored(
            self.experiment,
            self.plan[: self.size],
            self.logprobs[subject],
            checks,
            self.sample,
            self.checks.get(subject),
        )

    def _estimate(self, subject: Subject) -> Estimate:
        return metric(self.metric, estimate(self._scored(subject).cells), self.ratings)

    def _counts(self, subject: Subject) -> bool:
        """More cells are of no use to a model that fails the check, or that answers none."""
        return not self.check or (
            checked(self.check[0][0], self.checks[subject]).passed
            and not np.isnan(self._estimate(subject).value)
        )

    def _stderr(self, subject: Subject) -> float:
        return level(self.metric, self._estimate(subject)).stderr

    def _change(self, subject: Subject, baseline: Subject) -> Estimate:
        cells = [self._scored(own).cells for own in (subject, baseline)]
        scores = map(estimate, answered_by_all(cells) if self.check else cells)
        after, before = (metric(self.metric, own, self.ratings) for own in scores)
        return change(self.metric, after, before)

    def _widest_change(self) -> float:
        baseline, *others = self.subjects
        counted = filter(self._counts, others) if self._counts(baseline) else ()
        changes = (self._change(other, baseline) for other in counted)
        return max((float(np.nan_to_num(c.stderr, nan=math.inf)) for c in changes), default=0)

    def _finish(self, session: Session) -> None:
        self._expect(session, self.size)
        counted = list(filter(self._counts, self.subjects))
        errors = [self._widest_change(), *map(self._stderr, counted)] if counted else [math.nan]
        widest = float(np.max(errors))
        reason = Reason.PRECISION if widest <= self.precision else Reason.DATA
        reason = reason if counted else Reason.NO_ANSWERS
        for subject in self.subjects:
            own = reason if subject in counted else Reason.NO_ANSWERS
            stop = Stop(own, self.precision, self.size, len(self.plan), self.left_out)
            found = self._scored(subject).measurement(self.scorings[subject], self.setup, stop)
            self.write_measurement(subject, found)
        logger.info(
            "%s: %s after %d cells (%d of %d rows, %d prompts). "
            "Largest standard error %.2g; the aim was %g.",
            *(self.name, reason, self.size, len(found.rows), len(self.experiment)),
            *(len(found.prompts), widest, self.precision),
        )
        self.logprobs.clear()
