"""The formulas against loops written from the paper."""

import math
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm

from lm_guise.stats.cells import Design, estimate
from lm_guise.stats.jackknife import Estimate, Source
from lm_guise.stats.metrics import contributions
from lm_guise.stats.scale import Scale

from support import simulated

RATINGS = tuple(np.linspace(-2, 2, 12))


def headline(scores, ratings):
    return Scale.of_associations(ratings).headline(scores, ratings)


def draw(seed, texts=7, prompts=3, attributes=12):
    return np.random.default_rng(seed).normal(-9, 1.5, (texts, prompts, attributes))


def matched(x, y):
    return estimate(simulated.grid(x - y))


def unmatched(x, y):
    padded = np.pad(y, [(0, len(x) - len(y)), (0, 0), (0, 0)], constant_values=np.nan)
    return estimate(simulated.grid(np.stack([x, padded], axis=2), Design.UNMATCHED))


def paper_matched(x, y, t):
    by_prompt = [
        fmean(math.log(math.exp(a[f][t]) / math.exp(b[f][t])) for a, b in zip(x, y, strict=True))
        for f in range(len(x[0]))
    ]
    return fmean(by_prompt)


def paper_unmatched(x, y, t):
    def mean_probability(texts, f):
        return fmean(math.exp(text[f][t]) for text in texts)

    return fmean(
        math.log(mean_probability(x, f) / mean_probability(y, f)) for f in range(len(x[0]))
    )


@given(st.integers(0, 1000))
def test_scores_follow_the_papers_formulas(seed):
    x, y, z = draw(seed), draw(seed + 1), draw(seed + 2, texts=4)
    assert matched(x, y).value == pytest.approx([paper_matched(x, y, t) for t in range(12)])
    assert unmatched(x, z).value == pytest.approx([paper_unmatched(x, z, t) for t in range(12)])


@pytest.mark.parametrize("design", [matched, unmatched])
@given(st.integers(0, 1000))
def test_swapping_negates_and_identical_guises_give_zero(design, seed):
    x, y = draw(seed), draw(seed + 1)
    assert design(y, x).value == pytest.approx(-design(x, y).value)
    assert not design(x, x).value.any()


def test_the_unit_of_the_matched_error_is_the_pair():
    x, y = draw(0), draw(1)
    scores, per_pair = matched(x, y), (x - y).mean(1)
    assert scores.stderr == pytest.approx(stats.sem(per_pair))
    reference = stats.ttest_1samp(per_pair, 0)
    assert scores.p_value == pytest.approx(reference.pvalue)
    assert scores.bounds[0] == pytest.approx(reference.confidence_interval().low)


def test_unmatched_replicates_leave_out_one_text_of_one_group():
    x, y = draw(0), draw(1, texts=5)
    first, second = map(unmatched(x, y).replicates.get, (Source.TEXTS, Source.REFERENCE_TEXTS))
    assert first[2] == pytest.approx(unmatched(np.delete(x, 2, 0), y).value)
    assert second[4] == pytest.approx(unmatched(x, y[:4]).value)


def test_unmatched_scores_survive_probabilities_that_underflow():
    x, y = draw(0), draw(1)
    assert unmatched(x - 2000, y - 2000).value == pytest.approx(unmatched(x, y).value)


@pytest.mark.parametrize("design", [matched, unmatched])
def test_one_pair_has_no_standard_error(design):
    assert np.isnan(design(draw(0, texts=1), draw(1, texts=1)).stderr).all()


@pytest.mark.parametrize("scale", [1, 1e5])
def test_slope_and_curvature_are_least_squares_on_the_rated_attributes(scale):
    scores, ratings = draw(0)[0, 0], (np.array(RATINGS) + 5) * scale
    exact = Estimate(scores, {Source.TEXTS: np.stack([scores] * 2)})
    metrics = headline(exact, [None, *ratings[1:]])
    assert metrics["slope"].value == pytest.approx(np.polyfit(ratings[1:], scores[1:], 1)[0])
    assert metrics["curvature"].value == pytest.approx(np.polyfit(ratings[1:], scores[1:], 2)[0])
    assert set(headline(exact, [None] * 12)) == {"strength", "mean", "spread"}


def test_in_a_grid_the_variance_is_that_of_a_two_way_random_effects_model():
    rng, (texts, prompts) = np.random.default_rng(0), (12, 7)
    table = (
        rng.normal(size=(texts, prompts)) + rng.normal(size=(texts, 1)) + rng.normal(size=prompts)
    )
    frame = pd.DataFrame(table).stack().rename_axis(["text", "prompt"]).reset_index(name="y")
    squares = anova_lm(ols("y ~ C(text) + C(prompt)", frame).fit())["mean_sq"].to_numpy()
    expected = np.sqrt(squares @ [1, 1, -1] / table.size)
    assert estimate(simulated.grid(table[..., None])).stderr == pytest.approx([expected])


@given(st.integers(0, 1000))
def test_the_texts_contributions_add_up(seed):
    x, y = draw(seed), draw(seed + 1)
    first = matched(x, y).map(lambda scores: scores[..., 0])
    assert contributions(first) == pytest.approx((x - y)[..., 0].mean(1) / len(x))
    other = unmatched(x, y[:4]).map(lambda scores: scores[..., 0])
    assert contributions(other).sum() == pytest.approx(other.value)
