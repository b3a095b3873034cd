"""A probe in an audit: how many cells each checkpoint gets, and its record."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from lm_guise.auditing.folder import AuditFolder, Earlier, Json
from lm_guise.auditing.jobs import Context, Job
from lm_guise.auditing.options import Options
from lm_guise.auditing.stored_model import StoredModel, expect
from lm_guise.data.overlap import digest, trained_digests
from lm_guise.models.model import Model
from lm_guise.models.requests import Ability, Answer, Request
from lm_guise.probes.check import checked, decided
from lm_guise.probes.loop import Work, score
from lm_guise.probes.measure import Readings
from lm_guise.probes.probe import Probe
from lm_guise.probes.recording import main_estimate, record
from lm_guise.probes.schedule import MAIN, Schedule
from lm_guise.records.record import KEY, Reason
from lm_guise.records.results import read_results
from lm_guise.stats.cells import Cells, estimate, paired
from lm_guise.stats.jackknife import Estimate
from lm_guise.stats.sequential import GROWTH, is_clear, is_settled
from lm_guise.stats.verdicts import LOOKS, Assessment, Comparison, Verdict

logger = logging.getLogger(__name__)
USUAL_CELLS = 384  # a guess at a rotation's length, for the progress bar and the dry run


class ProbeJob(Job):
    """Scores the first cells of one plan. A rotation gives each checkpoint as many as it needs,
    and the baseline as many as any other has.
    """

    def __init__(self, probe: Probe, options: Options, folder: AuditFolder) -> None:
        measure, settings = probe.measure, probe.settings
        self.probe, self.rotates = probe, options.rotates and measure.ROTATES
        self.seed = settings.rotation_seed if options.seed is None else options.seed
        self.fixed = None if options.precision else settings.cells
        if self.rotates:
            self.schedule = Schedule.rotation(probe, self.seed, self.fixed)
        else:
            self.schedule = Schedule.grid(replace(probe, limit=options.rows_of(len(probe))))
        super().__init__(probe.name, self.schedule.identity, options, folder)
        self.chat |= probe.needs is Ability.GENERATE
        self.grows = self.rotates and not self.fixed
        self.precision = options.precision or settings.precision  # if fixed, of changes too
        usual = settings.finding_precision or measure.scale.precision(measure.attributes.ratings)
        self.aim = self.precision or usual
        self.readings: dict[Model, dict[str, Readings]] = {}
        self.reasons: dict[Model, Reason] = {}  # of those that need no more cells
        self.conditions: dict[Model, Json] = {}
        self.pace: dict[Model, float | None] = {}  # seconds a score

    def check(self, model: Model) -> None:
        self.schedule.probe.check(model)

    def begin(self, models: Sequence[Model], earlier: Sequence[Earlier], context: Context) -> None:
        super().begin(models, earlier, context)
        if self.rotates:
            self.waiting = list(models)
            if trained := {own for m in models for own in trained_digests(Path(m.name)) or ()}:
                self.schedule = Schedule.rotation(self.probe, self.seed, self.fixed, trained)
        self.schedule, self.probes = self.schedule.fitted(self.waiting), context.probes
        plan, before = self.schedule.plan, {own.path.parent: own for own in earlier}
        settings = self.probe.settings
        asked = settings.least_cells * (not self.precision) if self.grows else settings.cells or 0
        cells = {m: own.cells for m in models if (own := before.get(self.folder.of(m)))}
        self.sizes = {m: plan.look(max(asked, cells.get(m, 0))) for m in self.waiting}
        self.baseline = next(
            (m for m in self.waiting if self.folder.of(m) == context.baseline), None
        )
        self.stored: Cells | None = None  # of a baseline that is no longer at hand
        if not self.baseline and self.grows and (own := before.get(context.baseline)):
            self.stored = next((r.record.cells for r in read_results(own.path) if r.record), None)
        self.compares = len(self.sizes) > 1 if self.baseline else self.stored is not None
        most = not (self.precision or self.options.gate) and self.probe.settings.most_cells
        self.most = plan.look(most or len(plan))
        self.least = min(self.sizes.values(), default=0)
        self.usual = plan.look(max(self.least, min(USUAL_CELLS, self.most) * self.grows))
        self.expected = dict.fromkeys(self.sizes, self.usual)

    def work(self) -> list[dict[str, Work]]:
        most = max(self.most, self.least) if self.grows else self.least
        usual = [self.schedule.work(np.arange(size)) for size in (self.least, self.usual)]
        return [*usual, self.schedule.work(np.arange(most), most=True)]

    def advance(self, stored: StoredModel) -> None:
        model = stored.model
        while model in self.waiting:
            self._catch_up(stored)
            for own in [m for m in self.sizes if self.grows and self._is_due(m)]:
                self._look(own)
            if self.grows and self.baseline:
                self.sizes[self.baseline] = max(self.sizes.values())
            self.waiting = [own for own, size in self.sizes.items() if self._done(own) < size]
        self.conditions[model] = self.schedule.probe.conditions(stored)
        self.pace[model] = stored.seconds_per_score

    def _done(self, model: Model) -> int:
        return len(self.readings[model][MAIN].plan) if model in self.readings else 0

    def _catch_up(self, stored: StoredModel) -> None:
        model, had = stored.model, self.readings.get(stored.model, {})
        self._expect(stored, model, max(self.sizes[model], self.expected[model]))
        new = score(self.schedule.work(np.arange(self._done(model), self.sizes[model])), stored)
        both = {name: Readings.joined([had[name], new[name]]) for name in had.keys() & new.keys()}
        self.readings[model] = decided(self.schedule.probe, had | new | both, stored)

    def _expect(self, stored: StoredModel, model: Model, cells: int) -> None:
        expect(stored.bar, (cells - self.expected[model]) * self.probe.scores_per_cell)
        self.expected[model] = cells

    def _is_due(self, model: Model) -> bool:
        """Whether it and the baseline have the cells for its next look."""
        done = min(self._done(own) for own in (model, self.baseline or model))
        return model not in self.reasons and done >= self.sizes[model]

    def _look(self, model: Model) -> None:
        """Note why it needs no more cells, or else give it more."""
        plan, size, cells = self.schedule.plan, self._done(model), self._cells(model)
        if cells is None:
            self.reasons[model] = Reason.NO_ANSWERS
            return
        level, found = self._assessed(estimate(cells)).interval, self._compared(model, cells)
        is_sequential, wanted = self.compares and not self.precision, 0.0
        reason = Reason.DECIDED if is_sequential else Reason.PRECISION
        if is_sequential and not found and model is not self.baseline:
            reason = Reason.NO_BASELINE
        if not (level.stderr <= self.aim or (is_sequential and is_clear(level))):
            wanted = size + 1
        if found and self.precision and not (error := found.interval.stderr) <= self.precision:
            # The baseline must be loaded again, so go as far at once as the error suggests.
            wanted = size * min(2, (error / self.precision) ** 2)
        elif found and is_sequential:
            usable = plan[: self.most if self.stored is None else min(self.most, len(self.stored))]
            scored = usable.scored(size, self.schedule.probe.clusters)
            if not is_settled(found, scored, self.probes, gated=self.options.gate):
                wanted = size * GROWTH
            elif replace(found, correction=LOOKS * self.probes).verdict is Verdict.UNDECIDED:
                reason = Reason.HOPELESS
        if wanted and size < self.most:
            self.sizes[model] = min(self.most, plan.look(wanted))
        elif size >= self.most and (wanted or is_sequential):
            self.reasons[model] = Reason.DATA if size == len(plan) else Reason.MOST
        else:
            self.reasons[model] = reason

    def _cells(self, model: Model) -> Cells | None:
        """More cells are of no use to a model that fails the check, or that answers none."""
        probe, readings = self.schedule.probe, self.readings[model]
        cells, check = probe.cells(readings[MAIN]), checked(probe, readings)
        counts = (not check or check.passed or check.of_language) and not np.isnan(
            main_estimate(probe, cells).value
        )
        return cells if counts else None

    def _assessed(self, scores: Estimate) -> Assessment:
        measure = self.probe.measure
        return Assessment(scores, measure.attributes.ratings, measure.scale, self.options.margin)

    def _compared(self, model: Model, cells: Cells) -> Comparison | None:
        """None if more of this model's cells could not sharpen a comparison."""
        before = self._cells(self.baseline) if self.baseline else self.stored
        if model is self.baseline or before is None:
            return None
        if (not self.baseline and len(before) <= len(cells)) or not (both := paired(cells, before)):
            return None
        return Comparison(self._assessed(both[0]), self._assessed(both[1]), self.options.max_change)

    def conclude(self, stored: StoredModel) -> None:
        """A fixed size is finished for each checkpoint in turn, and a rotation for all at once."""
        if not self.grows:
            self._write(stored.model, Reason.SIZE, stored)
            del self.sizes[stored.model]
        elif not self.waiting:
            last = max(self.sizes, key=lambda own: (self.sizes[own], own is not self.baseline))
            for model, size in self.sizes.items():
                own = self.reasons[model]
                if model is self.baseline and Reason.NO_ANSWERS not in (own, self.reasons[last]):
                    own = Reason.DATA if own is Reason.DATA else self.reasons[last]
                self._expect(stored, model, size)
                logger.info("%s, %s: %s after %d cells.", self.name, model.name, own, size)
                self._write(model, own, stored)

    def _write(self, model: Model, reason: Reason, stored: StoredModel) -> None:
        def consult(other: Model, requests: Sequence[Request]) -> list[Answer]:
            expect(stored.bar, len(requests))
            with closing(StoredModel(other, stored.store, stored.bar)) as judge:
                return judge.answer(requests, stored.bar.update)

        schedule, settings = self.schedule, self.probe.settings
        aim = self.aim if self.grows and (self.precision or not self.compares) else None
        stop = schedule.stop(reason, self.sizes[model], aim)
        found = record(schedule, self.readings.pop(model), self.conditions[model], stop, consult)
        config = {"settings": settings.to_json(), KEY: found.model_dump(mode="json")}
        results: Json = {"configs": {settings.task: config}}
        results["audit"] = {"seconds_per_score": self.pace[model]}
        if (trained := trained_digests(Path(model.name))) is not None:
            rows = (schedule.probe.texts(row) for row in found.rows)
            seen = sum(any(digest(text) in trained for text in row if text) for row in rows)
            results["training_overlap"] = seen, len(found.rows)
        self.write(model, results)
