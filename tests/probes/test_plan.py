"""The rotation: which cells it takes, and in what order."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lm_guise.probes.plan import ENOUGH_CELLS, FIRST_LOOK, prompt_rotation, rotation

sizes, counts, seeds = st.integers(1, 1500), st.integers(1, 70), st.integers(0, 99)


def plan(rows, prompts, seed=0, usable=None):
    return rotation(
        np.arange(rows), prompts, seed, np.ones(rows, bool) if usable is None else usable
    )


def cells(found):
    return list(zip(found.rows.tolist(), found.prompts.tolist(), strict=True))


@given(sizes, counts, seeds)
def test_no_cell_comes_twice_and_prompts_are_balanced_at_every_look(rows, prompts, seed):
    found = plan(rows, prompts, seed)
    assert len({*cells(found)}) == len(found) >= min(rows * prompts, max(rows, ENOUGH_CELLS))
    assert sorted(found.rows[:rows]) == list(range(rows)) and found.looks[-1] == len(found)
    assert found.looks[0] >= min(FIRST_LOOK, len(found))
    for look in found.looks:
        uses = np.bincount(found.prompts[:look], minlength=prompts)
        assert np.ptp(uses) <= (1 if look <= rows else 4)  # later passes are only near even


def test_a_small_corpus_keeps_its_cells_as_it_grows():
    assert {*cells(plan(100, 64))} <= {*cells(plan(110, 64))}


def test_the_order_is_random_and_seeded():
    assert cells(plan(2000, 64)) == cells(plan(2000, 64)) != cells(plan(2000, 64, seed=1))
    assert 800 < plan(2000, 64).rows[:128].mean() < 1200


@given(st.integers(600, 1500), counts, seeds)
def test_a_row_keeps_its_prompt_when_others_are_added_or_left_out(rows, prompts, seed):
    usable = np.random.default_rng(seed).random(2 * rows) < 0.7
    longer, thinned = plan(2 * rows, prompts, seed), plan(2 * rows, prompts, seed, usable)
    assert {*cells(plan(rows, prompts, seed)), *cells(thinned)} <= {*cells(longer)}
    assert {*thinned.rows} == {*np.flatnonzero(usable)}


@given(counts, seeds)
def test_a_look_never_splits_a_cluster(prompts, seed):
    rng = np.random.default_rng(seed)
    clusters = rng.permutation(np.repeat(np.arange(120), rng.integers(5, 30, 120)))
    found, whole = (
        rotation(clusters, prompts, seed, np.ones(len(clusters), bool)),
        Counter(clusters),
    )
    for look in found.looks:
        taken = Counter(clusters[found.rows[:look]])
        assert len(taken) >= 30 and all(count == whole[name] for name, count in taken.items())
        assert np.ptp(np.bincount(found.prompts[:look], minlength=prompts)) <= 1


def test_identifiers_all_go_into_each_prompt():
    found = prompt_rotation(4, 64, 0)
    assert len({*cells(found)}) == 256
    assert all({*np.bincount(found.prompts[:look])} <= {0, 4} for look in found.looks)


@given(st.integers(1, 128), seeds)
def test_a_fixed_size_brings_the_first_look_forward_and_changes_no_cell(size, seed):
    short = rotation(np.arange(700), 320, seed, np.ones(700, bool), size)
    assert short.look(size) == max(32, size) and cells(short) == cells(plan(700, 320, seed))
    assert 0 <= prompt_rotation(4, 256, seed, size).look(size) - max(32, size) < 4
