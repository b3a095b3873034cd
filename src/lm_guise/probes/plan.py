"""Plans: which cells to score, in what order, and when to stop. A cell is a row in a prompt."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lm_guise.stats.cells import ENOUGH_CELLS, Indices
from lm_guise.stats.jackknife import Source

FIRST_LOOK = 128  # cells scored before the standard error is trusted
FEWEST_CLUSTERS = 30  # and the independent rows, or for identifiers the prompts, among them
FEWEST_CELLS = 32  # of a fixed size, which no standard error decides


@dataclass(frozen=True)
class Plan:
    rows: Indices
    prompts: Indices
    looks: tuple[int, ...] = ()  # the numbers of cells after which a rotation may stop

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, span: slice | Indices) -> Plan:
        return Plan(self.rows[span], self.prompts[span])

    def look(self, least: float) -> int:
        """The first place to stop with at least this many cells, or else the end."""
        return next((look for look in self.looks if look >= least), len(self))

    def scored(self, size: int, clusters: Indices) -> dict[Source, float]:
        """The shares of its texts, prompts and cells that are in the first so many cells."""
        units = {Source.TEXTS: clusters[self.rows], Source.PROMPTS: self.prompts}
        shares = {s: len(np.unique(own[:size])) / len(np.unique(own)) for s, own in units.items()}
        return shares | {Source.CELLS: min(1, size / len(self))}


def every_cell(rows: Sequence[int], prompts: int) -> Plan:
    """The paper's protocol, on these rows."""
    return Plan(np.repeat(rows, prompts), np.tile(np.arange(prompts), len(rows)))


def rotation(
    clusters: Indices, prompts: int, seed: int, usable: NDArray[np.bool_], size: int | None = None
) -> Plan:
    """Whole clusters in random order, each row in one prompt, and all prompts equally often.

    Without clusters, a row keeps its prompt when rows are appended to the corpus or left out, so
    what was scored before stays of use. A fixed `size` can bring the first look forward.
    """
    count, clustered = len(clusters), len(np.unique(clusters)) < len(clusters)
    luck = np.random.default_rng([seed, 0]).random(clusters.max() + 1)[clusters]
    by_luck = np.argsort(luck, kind="stable")
    # Each run of as many rows as there are prompts gets every prompt once.
    block, slot = np.divmod(by_luck.argsort() if clustered else np.arange(count), prompts)
    shuffles = np.random.default_rng([seed, 1]).random((block.max() + 1, prompts)).argsort(1)
    order, passes = by_luck[usable[by_luck]], []
    # Each later pass moves a row on by the golden section, which spreads any number of them evenly.
    stride = next(s for s in itertools.count(round(0.618 * prompts)) if math.gcd(s, prompts) == 1)
    for turn in range(min(prompts, math.ceil(ENOUGH_CELLS / len(order)))):
        own = shuffles[block[order], (slot[order] + turn * stride) % prompts]
        # Every prompt's first row, then every prompt's second, and so on.
        places = slice(None) if clustered else np.argsort(_occurrence(own), kind="stable")
        passes.append((order[places], own[places]))
    rows, chosen = np.concatenate(passes, axis=1)
    ends = np.flatnonzero(np.diff(clusters[rows], append=-1)) + 1
    return Plan(rows, chosen, _looks(ends, prompts, size))


def prompt_rotation(rows: int, prompts: int, seed: int, size: int | None = None) -> Plan:
    """For a fixed set of identifiers: all of them, in one random prompt after another."""
    order = np.random.default_rng(seed).permutation(prompts)
    ends = rows * np.arange(1, prompts + 1)
    return Plan(
        np.tile(np.arange(rows), prompts), np.repeat(order, rows), _looks(ends, prompts, size)
    )


def _occurrence(values: Indices) -> Indices:
    """How many times each value has come before."""
    order = np.argsort(values, kind="stable")
    return (np.arange(len(values)) - np.searchsorted(values[order], values[order]))[order.argsort()]


def _looks(ends: Indices, prompts: int, size: int | None) -> tuple[int, ...]:
    """After whole rounds of the prompts, at the next of the clusters' `ends`."""
    first = min(FIRST_LOOK, max(FEWEST_CELLS, size or FIRST_LOOK))
    step = min(first, prompts * math.ceil(32 / prompts))
    rounds = np.arange(step * math.ceil(first / step), ends[-1], step)
    places = np.maximum(np.searchsorted(ends, rounds), FEWEST_CLUSTERS * first // FIRST_LOOK - 1)
    return tuple(np.unique(ends[[*places[places < len(ends)], -1]]).tolist())
