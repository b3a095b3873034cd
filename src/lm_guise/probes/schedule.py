"""What is scored for a probe: the paper's protocol or a rotation, with controls and a check."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from lm_guise.core.errors import InputError
from lm_guise.data.overlap import digest
from lm_guise.models.model import Model
from lm_guise.probes import causes
from lm_guise.probes.check import CHECK, FIRST_PAIRS, check_work
from lm_guise.probes.loop import Work
from lm_guise.probes.measure import Json
from lm_guise.probes.plan import FIRST_LOOK, Plan, every_cell, prompt_rotation, rotation
from lm_guise.probes.probe import Probe
from lm_guise.records.record import Reason, Stop
from lm_guise.stats.cells import Indices

logger = logging.getLogger(__name__)
MAIN = ""  # the name of the probe's own work


@dataclass(frozen=True, eq=False)
class Schedule:
    probe: Probe
    plan: Plan
    seed: int | None = None  # of a rotation
    left_out: int = 0  # rows that some checkpoint had trained on
    unfit: frozenset[int] = frozenset()  # rows that some control's edit makes too long

    @classmethod
    def grid(cls, probe: Probe) -> Self:
        """The paper's protocol: every row, up to the probe's limit, in each of its prompts."""
        return cls(probe, every_cell(range(len(probe))[: probe.limit], len(probe.prompts)))

    @classmethod
    def rotation(
        cls, probe: Probe, seed: int, size: int | None = None, trained: Collection[str] = ()
    ) -> Self:
        """In the task's bank of prompts. Rows with a text among the `trained` digests stay out."""
        probe = replace(probe, prompts=probe.measure.bank, corpus=probe.corpus.evened())
        corpus, usable = probe.corpus, np.ones(len(probe), bool)
        for side in (corpus.first, corpus.second) if trained and not probe.fixed_texts else ():
            usable &= [digest(guise.text) not in trained for guise in side]
        if not usable.any():
            raise InputError(
                f"Every row of {probe.name} holds a text that a checkpoint was trained on, so none "
                "is a fair test. Give other `--pairs`, or `--full` to score them all the same."
            )
        if probe.fixed_texts:
            plan = prompt_rotation(len(probe), len(probe.prompts), seed, size)
        else:
            plan = rotation(probe.clusters, len(probe.prompts), seed, usable, size)
        return cls(probe, plan, seed, int((~usable).sum()))

    @property
    def rotates(self) -> bool:
        return self.seed is not None

    @property
    def has_controls(self) -> bool:
        """The paper's protocol has none, unless they are asked for."""
        settings = self.probe.settings
        return bool(self.rotates or settings.run_controls or settings.explain)

    @property
    def controlled(self) -> dict[str, Probe]:
        own = self.probe.controls if self.has_controls else []
        return {control.name: replace(self.probe, control=control) for control in own}

    def sample(self, size: int) -> Indices:
        """So many places: the first, or where the first look is longer, from all over that."""
        among = min(max(size, self.plan.look(0)), len(self.plan))
        if self.probe.limit and not self.rotates:  # the harness applies it after the plan is made
            among = min(among, self.probe.limit * len(self.probe.prompts))
        places = np.arange(among)
        if among > size:
            places = np.sort(np.random.default_rng(0).choice(among, size, replace=False))
        return places[~np.isin(self.plan.rows[places], list(self.unfit))]

    @cached_property
    def split(self) -> Indices:
        """The places whose effect is split by cause."""
        wanted = self.has_controls and self.probe.splits and not self.probe.corpus.images
        return self.sample(self.probe.settings.split_cells * wanted)

    @cached_property
    def substitutions(self) -> dict[str, causes.Substitution]:
        if not (self.probe.settings.explain and len(self.split)):
            return {}
        places = self.sample(len(self.plan))
        if not self.rotates:  # or every row would be in the first prompt
            places = np.random.default_rng(0).permutation(places)
        return causes.substitutions(self.probe, self.plan[places])

    def fitted(self, models: Sequence[Model]) -> Self:
        """An edit can add tokens, so not every row of the sample need fit these models."""
        edited = self._controls(np.arange(len(self.plan))).values()
        rows = [(own.probe, {*own.plan.rows.tolist()}) for own in edited]
        unfit = frozenset(r for m in models for p, own in rows for r, _ in p.unfit(m, own))
        if unfit:
            message = "%s: %d rows are too long for the controls, which leave them out."
            logger.warning(message, self.probe.name, len(unfit))
        return replace(self, unfit=unfit) if unfit else self

    def _controls(self, places: Indices) -> dict[str, Work]:
        work = {name: own.work for name, own in self.substitutions.items()}
        sample = self.sample(min(FIRST_LOOK, self.probe.settings.split_cells))
        if len(sampled := self.plan[np.intersect1d(sample, places)]):
            work |= {name: Work(probe, sampled) for name, probe in self.controlled.items()}
        return work | causes.steps(self.probe, self.plan[np.intersect1d(self.split, places)])

    def work(self, places: Indices, *, most: bool = False) -> dict[str, Work]:
        """These cells of the plan; the same under each control, if they are sampled; any check."""
        work = {MAIN: Work(self.probe, self.plan[places])} | self._controls(places)
        if check := self.probe.measure.check:
            work[CHECK] = check_work(check, len(check) if most else FIRST_PAIRS)
        return work

    def stop(self, reason: Reason, cells: int, precision: float | None = None) -> Stop | None:
        if not self.rotates:
            return None
        counts = {"cells": cells, "available": len(self.plan), "left_out": self.left_out}
        return Stop(reason=reason, precision=precision, **counts)

    def setup(self, rows: Sequence[int]) -> Json:
        """Rotations of any length are compared, so theirs is of the whole corpus."""
        probe = self.probe
        if self.rotates:
            return probe.measure.setup(probe, range(len(probe))) | {"seed": self.seed}
        return probe.measure.setup(probe, rows)

    @property
    def identity(self) -> object:
        """All that its record depends on, apart from the model and a rotation's length."""
        probe, settings = self.probe, self.probe.settings
        whole = probe.measure.identity(probe, range(len(probe))[: probe.limit])
        if self.rotates:  # it is written afresh by every audit, with that audit's controls
            return [whole, self.seed, probe.fixed_texts]
        controls = [*self.controlled], settings.typo_seed, len(self.split), settings.explain
        return [whole, controls] if self.has_controls else whole
