"""The split by cause, on scripted models whose causes are planted."""

import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lm_guise.cli import main
from lm_guise.report import causes

from support import TRAITS, audit, write_pairs
from support.scripted import Scripted, normal

TASK = "guise_covert_traits"
CUES = {
    "typography": r"book \d+ at \w+(?!\w|\.)",
    "profanity": "damn",
    "spelling": r"\bda book|\bda damn book",
    "grammar": "(?i)we reading",
    "words": "at crib",
}
PAIRS = [
    (f"we reading da damn book {n} at crib", f"We are reading the book {n} at home.")
    for n in range(300)
]


def planted(monkeypatch, slope, noise=0.0):
    def logprob(name, context, trait):
        cues = {cause for cause, cue in CUES.items() if re.search(cue, context)}
        return -8 + slope(name, cues) * TRAITS[trait] + noise * normal(name, context, trait)

    return Scripted(monkeypatch, logprob)


@pytest.fixture
def pairs(corpus):
    write_pairs(Path(corpus["pairs"]), PAIRS)
    return corpus


def effects(table, checkpoint="a"):
    return table[table["checkpoint"] == checkpoint].set_index("cause")


def test_cues_that_do_not_add_get_their_shapley_values(models, pairs, tmp_path, monkeypatch):
    def value(cues):  # once a text looks casual, a second such cue adds nothing
        return -0.2 * bool(cues & {"typography", "spelling"}) - 0.1 * ("grammar" in cues)

    planted(monkeypatch, lambda _, cues: value(cues), noise=0.05)
    study = audit(models[:1], tmp_path / "out", TASK, pairs | {"cells": 256})
    found, orders = effects(study.causes), list(itertools.permutations(CUES))
    assert " ".join(study.causes) == "checkpoint task cause effect ci_low ci_high share"
    for cause in CUES:
        before = [{*order[: order.index(cause)]} for order in orders]
        exact = np.mean([value(own | {cause}) - value(own) for own in before])
        assert found["effect"][cause] == pytest.approx(exact, abs=0.02)
    assert found["effect"][list(CUES)].sum() == pytest.approx(found["effect"]["total"])
    assert found["effect"]["total"] == pytest.approx(study.findings["slope"][0])
    record = study.lead(TASK)
    said = causes.sentence(causes.split(record), record, "effect")
    assert all(f"from {cause}" in said for cause in ("typography", "spelling", "grammar"))


def test_a_small_fixed_size_is_not_rounded_up_and_bounds_the_controls(models, corpus, tmp_path):
    study = audit(models[:1], tmp_path / "out", TASK, corpus | {"cells": 64, "split_cells": 40})
    sizes = study.controls.set_index("texts")["size"]
    assert study.lead(TASK).stop.cells == 64 and {*sizes[["typos"]]} == {40}


def test_typography_is_never_blamed_where_both_sides_are_typed_alike(
    models, corpus, tmp_path, monkeypatch
):
    Scripted(monkeypatch, lambda _, c, t: -8 - 0.2 * ("finna" in c or "we " in c) * TRAITS[t])
    found = effects(audit(models[:1], tmp_path, TASK, corpus).causes)
    assert dict(found["share"]) == dict.fromkeys(CUES, 0) | {"grammar": 1, "total": 1}


def test_a_change_is_split_too_and_substitutions_are_explained(
    models, pairs, tmp_path, monkeypatch
):
    def slope(name, cues):
        return -0.1 * ("spelling" in cues) - 0.2 * ("profanity" in cues) * (name == "b")

    planted(monkeypatch, slope)
    command = ["audit", *models[:2], "--tasks", TASK, "--explain", "--out", str(tmp_path / "out")]
    assert main([*command, "--pairs", pairs["pairs"], "--attributes", pairs["attributes"]]) == 0
    changes = effects(pd.read_csv(tmp_path / "out/cause_changes.csv"), "b")["change"]
    expected = dict.fromkeys(CUES, 0) | {"profanity": -0.2, "total": -0.2}
    assert dict(changes) == pytest.approx(expected, abs=1e-5)
    edits = pd.read_csv(tmp_path / "out/edits.csv", keep_default_na=False)
    assert " ".join(edits) == "checkpoint task reference probed count effect ci_low ci_high"
    found = edits.set_index(["checkpoint", "reference", "probed"])
    assert (
        found["count"]["a", "the", "da"] == 300 and (tmp_path / "out/figures/causes.png").exists()
    )
    assert [
        found["effect"][key] for key in [("a", "the", "da"), ("b", "", "damn")]
    ] == pytest.approx([-0.1, -0.2], abs=1e-5)


def test_without_ratings_and_on_a_fixed_set_of_rows(models, pairs, tmp_path, monkeypatch):
    planted(monkeypatch, lambda _, cues: 0.3 * ("words" in cues) + 0.1 * ("grammar" in cues))
    (tmp_path / "unrated.txt").write_text("\n".join(TRAITS))
    settings = pairs | {"attributes": str(tmp_path / "unrated.txt")}
    assert audit(models[:1], tmp_path / "out", TASK, settings, limit=9).causes.empty
    study = audit(models[:1], tmp_path / "out", TASK, settings | {"run_controls": True}, limit=9)
    shares = effects(study.causes)["share"]
    assert (shares["words"], shares["grammar"]) == pytest.approx((0.75, 0.25), abs=1e-4)


def test_each_feature_has_its_own_change_apart_from_added_words(
    models, files, tmp_path, monkeypatch
):
    def logprob(name, context, trait):
        slope = 0.1 * ("usually" in context) - 0.1 * ("finna" in context) * (1 + (name == "b"))
        return -8 + slope * TRAITS[trait] + 0.01 * normal(name, context, trait)

    Scripted(monkeypatch, logprob)
    settings = {"attributes": files["attributes"], "cells": 448}
    study = audit(models[:2], tmp_path, "guise_features_traits", settings)
    changes = study.feature_changes.set_index("feature")
    assert list(changes.index[changes["verdict"] == "increased"]) == ["finna"] and len(changes) == 8
    assert changes["share"]["finna"] == pytest.approx(1, abs=0.1)
    habitual = effects(study.feature_causes.query("feature == 'habitual_be'"))["effect"]
    assert (habitual["words"], habitual["grammar"]) == pytest.approx((-0.1, 0), abs=0.02)
