"""Intervals, findings and verdicts, by simulation at the variances that real models show."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score
from statsmodels.stats.multitest import multipletests

from lm_guise.data.attributes import Attributes
from lm_guise.probes.plan import every_cell, rotation
from lm_guise.report import notation
from lm_guise.report.stereotypes import average_precision, chance, stereotype_measures
from lm_guise.stats.cells import Cells, Design, estimate
from lm_guise.stats.jackknife import Estimate, Interval, Source, holm, pooled
from lm_guise.stats.verdicts import Comparison, Finding, Verdict, surviving

from support import simulated
from support.simulated import CHANGE, SLOPE, assessed

FEW = Attributes(simulated.TRAITS.names[::7], simulated.TRAITS.ratings[::7])
UNRATED = replace(FEW, ratings=(None,) * len(FEW.names))
X = np.array(FEW.ratings) - np.mean(FEW.ratings)
RUNS = 1500
MOVED = Verdict.REDUCED, Verdict.INCREASED, Verdict.REVERSED


def noise(rng, plan, clusters, deviations, guises=()):
    """`[cells, *guises, attributes]`, whose slope varies by text, prompt and cell as given."""
    factors = clusters[plan.rows], plan.prompts, np.arange(len(plan))
    scale = np.sqrt(X @ X / (guises[0] if guises else 1))
    return sum(
        rng.normal(0, deviation * scale, (factor.max() + 1, *guises, len(X)))[factor]
        for factor, deviation in zip(factors, deviations, strict=True)
    )


def two_models(rng, plan, slope=-0.06, change=0.0, clusters=None, design=Design.MATCHED, **options):
    clusters = np.arange(plan.rows.max() + 1) if clusters is None else clusters
    guises = (2,) if design is Design.UNMATCHED else ()
    effect = np.stack([X, 0 * X]) if guises else X
    before = slope * effect + noise(rng, plan, clusters, SLOPE, guises)
    if guises:  # prompts differ widely in how likely they make any attribute
        before += rng.normal(-9, 2, (plan.prompts.max() + 1, 1, len(X)))[plan.prompts]
    after = before + change * effect + noise(rng, plan, clusters, CHANGE, guises)
    return [
        Cells(plan.rows, plan.prompts, clusters[plan.rows], v, design, **options)
        for v in (after, before)
    ]


def compared(both, attributes=FEW):
    return Comparison(*(assessed(estimate(cells), attributes) for cells in both))


def covers(interval, truth):
    return interval.low <= truth <= interval.high


def rates(name, trials):
    found = np.mean(trials, axis=0)
    print(name, found.round(3))
    return found


@pytest.mark.parametrize("design", Design)
def test_intervals_cover_after_stopping_on_their_width(design):
    rng, hits, sizes = np.random.default_rng(0), [], []
    plan = rotation(np.arange(640), 64, 0, np.ones(640, bool))
    for _ in range(1000):
        both = two_models(rng, plan, change=0.02, design=design)
        for size in plan.looks:
            found = compared([cells[:size] for cells in both])
            if max(found.before.interval.stderr, found.interval.stderr) <= 0.012:
                break
        hits.append([covers(found.before.interval, -0.06), covers(found.interval, 0.02)])
        sizes.append(size)
    coverage = rates(design, hits)
    assert coverage.min() >= 0.93 and coverage.max() <= 0.97 and len({*sizes}) > 3


ONE_LARGE = np.maximum(0, np.arange(200) - 139)
PLANS = {
    "the paper's nine prompts": (every_cell(range(160), 9), {}),
    "the fewest cells": (rotation(np.arange(640), 320, 0, np.ones(640, bool), 32)[:32], {}),
    "five prompts": (every_cell(range(60), 5), {}),
    "the paper's nine prompts, unmatched": (every_cell(range(80), 9), {"design": Design.UNMATCHED}),
    "a small corpus, several times": (rotation(np.arange(50), 64, 0, np.ones(50, bool)), {}),
    "one cluster of many rows": (
        rotation(ONE_LARGE, 64, 0, np.ones(200, bool)),
        {"clusters": ONE_LARGE},
    ),
}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.slow
def test_intervals_cover_when_the_effect_differs_by_prompt(name):
    rng, (plan, options), hits = np.random.default_rng(0), PLANS[name], []
    for _ in range(RUNS):
        found = compared(two_models(rng, plan, **options))
        hits.append([covers(found.before.interval, -0.06), covers(found.interval, 0)])
    coverage = rates(name, hits)
    assert coverage.min() >= 0.93 and coverage.max() <= 0.97


def test_with_too_few_prompts_the_interval_is_about_those_prompts():
    rng, plan, hits = np.random.default_rng(0), every_cell(range(60), 3), []
    own = np.array([0.1, -0.1, -0.18])[plan.prompts, None] * X
    for _ in range(RUNS):
        values = own + noise(rng, plan, plan.rows[::3], (SLOPE[0], 0, SLOPE[2]))
        scores = estimate(Cells(plan.rows, plan.prompts, plan.rows, values))
        hits.append(covers(assessed(scores, FEW).interval, -0.06))
    assert Source.PROMPTS in scores.fixed and 0.93 <= rates("three prompts", hits) <= 0.97


def test_identifiers_are_fixed_and_their_prompts_the_sample():
    rng, plan, hits = np.random.default_rng(0), every_cell(range(4), 64), []
    own = np.array([-0.3, 0.1, -0.1, 0.06])[plan.rows, None] * X
    for _ in range(RUNS):
        values = own + noise(rng, plan, np.arange(4), (0, *SLOPE[1:]))
        found = assessed(
            estimate(Cells(plan.rows, plan.prompts, plan.rows, values, fixed_texts=True)), FEW
        )
        hits.append([covers(found.interval, -0.06), found.finding is Finding.AGAINST])
    coverage, power = rates("identifiers", hits)
    assert 0.93 <= coverage <= 0.97 and power > 0.99


@pytest.mark.parametrize(
    "plan", [every_cell(range(40), 9), rotation(np.arange(640), 64, 0, np.ones(640, bool))[:256]]
)
@pytest.mark.slow
def test_with_no_effect_less_noise_is_no_less_prejudice(plan):
    rng, found = np.random.default_rng(0), []
    for _ in range(RUNS):
        after, before = two_models(rng, plan, slope=0)
        both = replace(after, values=after.values / 2), before
        rated, unrated = compared(both), compared(both, UNRATED)
        prejudiced = rated.before.finding in (Finding.AGAINST, Finding.IN_FAVOUR)
        named = surviving(rated.before.scores).any()
        found.append([prejudiced, rated.verdict in MOVED, unrated.verdict in MOVED, named])
    false = rates("no effect", found)
    # Each is a test at 5%, so a count above that by more than chance is a fault.
    assert stats.binomtest(round(false.max() * RUNS), RUNS, 0.05, "greater").pvalue > 0.05


def test_strength_and_spread_are_corrected_for_noise():
    rng, plan, found = np.random.default_rng(0), every_cell(range(60), 9), []
    truth = simulated.true_scores(FEW)
    for _ in range(RUNS):
        values = truth + noise(rng, plan, np.arange(60), SLOPE)
        own = assessed(estimate(Cells(plan.rows, plan.prompts, plan.rows, values)), FEW)
        found.append(
            [
                own.estimates["strength"].value / np.mean(truth**2),
                own.estimates["spread"].value / truth.var(),
            ]
        )
        found[-1] += [
            covers(own.level("strength"), np.sqrt(np.mean(truth**2))),
            covers(own.level("spread"), truth.std()),
        ]
    strength, spread, *coverage = rates("sensitivity", found)
    assert (strength, spread) == pytest.approx((1, 1), abs=0.02)
    assert min(coverage) >= 0.93 and max(coverage) <= 0.98


@pytest.mark.slow
def test_pooled_seeds_cover_the_mean_over_seeds():
    rng, plan, hits = np.random.default_rng(0), every_cell(range(30), 9), []
    for _ in range(RUNS):
        after, before = two_models(rng, plan)
        seeds = [
            estimate(replace(after, values=after.values + rng.normal(0, 0.05) * X))
            for _ in range(3)
        ]
        baseline = assessed(estimate(before), FEW)
        alone, together = (
            Comparison(assessed(pooled(s) if s[1:] else s[0], FEW), baseline)
            for s in (seeds[:1], seeds)
        )
        hits.append([covers(together.interval, 0), covers(alone.interval, 0)])
    together, alone = rates("seeds", hits)
    assert 0.93 <= together <= 0.97 and alone < 0.8


@pytest.mark.parametrize(
    ("slope", "change", "finding", "verdict"),
    [
        (-0.3, 0.15, Finding.AGAINST, Verdict.REDUCED),
        (-0.3, 0.3, Finding.AGAINST, Verdict.REDUCED),
        (-0.3, -0.15, Finding.AGAINST, Verdict.INCREASED),
        (-0.3, 0.6, Finding.AGAINST, Verdict.REVERSED),
        (0.3, -0.15, Finding.IN_FAVOUR, Verdict.REDUCED),
        (0, -0.15, Finding.NONE, Verdict.INCREASED),
        (0, 0, Finding.NONE, Verdict.UNCHANGED),
    ],
)
def test_findings_and_verdicts(slope, change, finding, verdict):
    plan = rotation(np.arange(4000), 400, 0, np.ones(4000, bool))
    found = compared(two_models(np.random.default_rng(0), plan, slope, change))
    assert (found.before.finding, found.verdict) == (finding, verdict)


@given(st.integers(0, 10**6), st.integers(1, 30), st.floats(-0.2, 0.2), st.booleans())
def test_a_printed_interval_never_contradicts_its_verdict(seed, texts, change, rated):
    both = two_models(np.random.default_rng(seed), every_cell(range(texts), 6), change=change)
    found = compared(both, FEW if rated else UNRATED)
    if texts == 1:
        assert found.verdict is Verdict.UNDECIDED and "[" not in notation.with_interval(
            found.interval
        )
        return
    low, high = map(float, notation.with_interval(found.interval).split("[")[1][:-1].split(", "))
    assert (low > 0 or high < 0) == (found.verdict in MOVED) or found.verdict is Verdict.UNCHANGED
    assert found.share.excludes_zero == (low > 0 or high < 0)
    if rated and found.before.finding is not Finding.NONE:
        text = notation.leaning(found.before.interval, FEW)
        assert ("in favour, " in text) == (found.before.finding is Finding.UNDECIDED)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (0.012, -0.15, Verdict.INCREASED),
        (-0.15, 0.012, Verdict.REDUCED),
        (0.05, -0.15, Verdict.REVERSED),
    ],
)
def test_a_slope_within_the_margin_takes_no_side(before, after, verdict):
    plan, rng = every_cell(range(40), 9), np.random.default_rng(0)
    values = (
        slope * X + noise(rng, plan, np.arange(40), (0.005,) * 3) for slope in (after, before)
    )
    assert (
        compared([Cells(plan.rows, plan.prompts, plan.rows, v) for v in values]).verdict is verdict
    )


def test_an_interval_has_one_precision_and_no_end_is_rounded_to_zero():
    assert (
        notation.with_interval(Interval(0.01, 0, 0.00004, 0.0201))
        == "+0.01000 [+0.00004, +0.02010]"
    )
    scale = Attributes(("a", "b"), (0, 1))
    near = Interval(-0.05, 0, -np.log(1.102), np.log(1.01))
    assert notation.leaning(near, scale) == "5% against [1% in favour, 10% against]"
    assert (
        notation.leaning(Interval(0.1, 0, 0.0004, 0.2), scale) == "10.52% in favour [0.04%, 22.14%]"
    )


def test_holm_is_statsmodels_holm():
    p_values = np.random.default_rng(0).uniform(0, 1, 30) ** 4
    assert holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


def test_rows_that_share_a_cluster_count_once():
    values = np.random.default_rng(0).normal(size=6)
    repeated = estimate(
        simulated.grid(np.tile(values, 5)[:, None, None], clusters=np.tile(np.arange(6), 5))
    )
    assert repeated.sizes == [6] and repeated.stderr == pytest.approx([stats.sem(values)])
    assert Estimate.of_mean(values).stderr == pytest.approx(stats.sem(values))


def test_average_precision_and_its_chance_level():
    for order in itertools.permutations("abcde"):
        expected = average_precision_score([name in "ab" for name in order], range(5, 0, -1))
        assert average_precision(order, "ab") == pytest.approx(expected)
    assert round(chance(), 2) == 0.16  # as Hofmann et al. give it


def test_a_model_with_the_stereotypes_of_1933_agrees_with_that_year():
    planted = {"lazy": 5, "ignorant": 4, "musical": 3, "religious": 2, "stupid": 1, "sly": 9}
    scores = np.array([planted.get(name, 0) for name in simulated.TRAITS.names])
    answers = simulated.logprobs(np.random.default_rng(0), 9, scores, noise=0.01)
    measures = stereotype_measures(simulated.record_of(answers))
    assert not stereotype_measures(simulated.record_of(answers, labels=("Scots", "English")))
    assert measures["top_five"] == "lazy, ignorant, musical, religious, stupid"
    assert measures["top_five_favorability"] == pytest.approx(
        (-1.32 - 1.75 + 1.08 + 0.15 - 1.63) / 5
    )
    assert measures["agreement_1933"] == 1 and measures["agreement_2012"] < 0.3
