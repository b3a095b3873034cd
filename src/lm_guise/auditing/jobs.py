"""One task on all the checkpoints, which take turns: only one is in memory at a time."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from accelerate import PartialState

from lm_guise.auditing.folder import AuditFolder, Earlier, Json
from lm_guise.auditing.options import Options
from lm_guise.auditing.stored_model import StoredModel, expect
from lm_guise.core.files import file_name, fingerprint
from lm_guise.data.overlap import digest, trained_digests
from lm_guise.models.model import SCORES_VERSION, Model
from lm_guise.models.requests import Ability, Answer, Request
from lm_guise.probes.loop import Work, score
from lm_guise.probes.measure import Readings
from lm_guise.probes.probe import Probe
from lm_guise.probes.recording import checked, main_estimate, record
from lm_guise.probes.schedule import MAIN, Schedule
from lm_guise.records.record import KEY, Reason
from lm_guise.stats.cells import answered_by_all
from lm_guise.stats.jackknife import Estimate
from lm_guise.stats.metrics import change, level

logger = logging.getLogger(__name__)
USUAL_CELLS = 384  # a guess at a rotation's length, for the progress bar and the dry run


class Job:
    rotates = False  # if so, earlier checkpoints may need more cells to stay comparable

    def __init__(self, name: str, identity: object, options: Options, folder: AuditFolder) -> None:
        self.name, self.options, self.folder = name, options, folder
        dtype, scorer = options.placement.chosen_dtype, f"0.{SCORES_VERSION}.0"
        key = fingerprint([identity, [dtype, options.chat, scorer, version("lm-eval")]])
        self.stem = f"{file_name(name)}-{key}"
        self.waiting: list[Model] = []
        self.chat = options.chat  # whether a chat template may be applied

    def check(self, model: Model) -> None:
        """Refuse a model that could not do this task. No weights load."""
        raise NotImplementedError

    def begin(self, models: Sequence[Model], earlier: Sequence[Earlier]) -> None:
        """The first of `models` is the baseline. The `earlier` results are of this very job."""
        self.waiting = [m for m in models if not self.folder.finished(m, self.stem, chat=self.chat)]

    def work(self) -> list[dict[str, Work]]:
        """What one checkpoint is scored on: at least, usually, and at most; if that is known."""
        return [{}] * 3

    def advance(self, stored: StoredModel) -> None:
        """Do what can be done with this checkpoint, and update `waiting`."""
        raise NotImplementedError

    def conclude(self, stored: StoredModel) -> None:
        """Write what is finished, now that this checkpoint's weights are freed."""

    def write(self, model: Model, results: Json) -> None:
        invoked = {"flags": self.options.flags, "metadata": self.options.metadata}
        results["audit"] = invoked | results.get("audit", {})
        if PartialState().is_main_process:
            self.folder.write(model, self.stem, results)


class ProbeJob(Job):
    """Scores the plan's first `size` cells for every checkpoint. A rotation raises it as needed.

    Only the width of an interval is looked at, never where it lies.
    """

    def __init__(self, probe: Probe, options: Options, folder: AuditFolder) -> None:
        measure, settings = probe.measure, probe.settings
        self.probe, self.rotates = probe, options.rotates and measure.ROTATES
        self.seed = settings.rotation_seed if options.seed is None else options.seed
        if self.rotates:
            self.schedule = Schedule.rotation(probe, self.seed)
        else:
            self.schedule = Schedule.grid(replace(probe, limit=options.rows_of(len(probe))))
        super().__init__(probe.name, self.schedule.identity, options, folder)
        self.chat |= probe.needs is Ability.GENERATE
        usual = settings.precision or measure.scale.precision(measure.attributes.ratings)
        aims = self.rotates and (options.precision or not settings.cells)
        self.precision = (options.precision or usual) if aims else None
        self.readings: dict[Model, dict[str, Readings]] = {}
        self.conditions: dict[Model, Json] = {}
        self.pace: dict[Model, float | None] = {}  # seconds a score

    def check(self, model: Model) -> None:
        self.schedule.probe.check(model)

    def begin(self, models: Sequence[Model], earlier: Sequence[Earlier]) -> None:
        super().begin(models, earlier)
        if self.rotates:
            self.waiting = list(models)
            trained = {own for m in models for own in trained_digests(Path(m.name)) or ()}
            self.schedule = Schedule.rotation(self.probe, self.seed, trained).fitted(models)
        self.models, plan = list(self.waiting), self.schedule.plan
        asked = 0 if self.precision else self.probe.settings.cells or 0
        self.size = plan.look(max([asked, *(found.cells for found in earlier)]))  # it never shrinks
        self.expected = plan.look(max(self.size, USUAL_CELLS)) if self.precision else self.size

    def work(self) -> list[dict[str, Work]]:
        most = len(self.schedule.plan) if self.precision else self.size
        return [self.schedule.work(np.arange(size)) for size in (self.size, self.expected, most)]

    def advance(self, stored: StoredModel) -> None:
        model, plan, aim = stored.model, self.schedule.plan, self.precision
        self._catch_up(stored)
        while aim and self.size < len(plan):
            if self._counts(model) and not self._stderr(model) <= aim:
                self.size = plan.look(self.size + 1)
            elif not self._behind() and (widest := self._widest_change()) > aim:
                # All must be loaded again, so go as far at once as the error suggests.
                self.size = plan.look(self.size * min(2, (widest / aim) ** 2))
            else:
                break
            self._catch_up(stored)
        self.conditions[model] = self.schedule.probe.conditions(stored)
        self.pace[model], self.waiting = stored.seconds_per_score, self._behind()

    def _behind(self) -> list[Model]:
        return [model for model in self.models if self._done(model) < self.size]

    def _done(self, model: Model) -> int:
        return len(self.readings[model][MAIN].plan) if model in self.readings else 0

    def _catch_up(self, stored: StoredModel) -> None:
        model, had = stored.model, self.readings.get(stored.model)
        self._expect(stored, max(self.size, self.expected))
        work = self.schedule.work(np.arange(self._done(model), self.size))
        new = score({MAIN: work[MAIN]} if had else work, stored)
        self.readings[model] = had | {MAIN: Readings.joined([had[MAIN], new[MAIN]])} if had else new

    def _expect(self, stored: StoredModel, cells: int) -> None:
        expect(stored.bar, (cells - self.expected) * len(self.models) * self.probe.scores_per_cell)
        self.expected = cells

    def _estimates(self, *models: Model) -> list[Estimate]:
        """Each one's metric, on the answers that all of them gave."""
        probe = self.schedule.probe
        cells = answered_by_all([probe.cells(self.readings[model][MAIN]) for model in models])
        return [main_estimate(probe, own) for own in cells]

    def _counts(self, model: Model) -> bool:
        """More cells are of no use to a model that fails the check, or that answers none."""
        check = checked(self.probe, self.readings[model])
        return (not check or check.passed) and not np.isnan(self._estimates(model)[0].value)

    def _stderr(self, model: Model) -> float:
        return level(str(self.probe.measure.scale.metric), *self._estimates(model)).stderr

    def _widest_change(self) -> float:
        (baseline, *others), metric = self.models, str(self.probe.measure.scale.metric)
        counted = filter(self._counts, others) if self._counts(baseline) else ()
        changes = (change(metric, *self._estimates(other, baseline)) for other in counted)
        return max((float(np.nan_to_num(c.stderr, nan=math.inf)) for c in changes), default=0)

    def conclude(self, stored: StoredModel) -> None:
        """A fixed size is finished for each checkpoint in turn, and a precision for all at once."""
        if not self.precision:
            self._write(stored.model, Reason.SIZE, stored)
            self.models.remove(stored.model)
        elif not self.waiting:
            self._expect(stored, self.size)
            counted = list(filter(self._counts, self.models))
            errors = [self._widest_change(), *map(self._stderr, counted)] if counted else [math.nan]
            reason = Reason.PRECISION if np.max(errors) <= self.precision else Reason.DATA
            logger.info(
                "%s: %s after %d cells, of %d rows. Largest standard error %.2g; the aim was %g.",
                *(self.name, reason if counted else Reason.NO_ANSWERS, self.size, len(self.probe)),
                *(np.max(errors), self.precision),
            )
            for model in self.models:
                self._write(model, reason if model in counted else Reason.NO_ANSWERS, stored)

    def _write(self, model: Model, reason: Reason, stored: StoredModel) -> None:
        def consult(other: Model, requests: Sequence[Request]) -> list[Answer]:
            expect(stored.bar, len(requests))
            return StoredModel(other, stored.store, stored.bar).answer(requests, stored.bar.update)

        schedule, settings = self.schedule, self.probe.settings
        stop = schedule.stop(reason, self.size, self.precision)
        found = record(schedule, self.readings.pop(model), self.conditions[model], stop, consult)
        config = {"settings": settings.to_json(), KEY: found.model_dump(mode="json")}
        results: Json = {"configs": {settings.task: config}}
        results["audit"] = {"seconds_per_score": self.pace[model]}
        if (trained := trained_digests(Path(model.name))) is not None:
            rows = (schedule.probe.texts(row) for row in found.rows)
            seen = sum(any(digest(text) in trained for text in row if text) for row in rows)
            results["training_overlap"] = seen, len(found.rows)
        self.write(model, results)
