"""What the report says in words: remarks, seeds, training steps and the gate."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.multitest import multipletests

from lm_guise.cli import main
from lm_guise.core.errors import InputError
from lm_guise.data.attributes import Attributes
from lm_guise.report import load, prose
from lm_guise.report.answer import answer
from lm_guise.report.figures import answer as figures
from lm_guise.report.figures import overview, style
from lm_guise.report.gate import failures, objections

from support import TRAITS, simulated, write_pairs
from support.scripted import Scripted, normal

TASK = "guise_covert_traits"
RATINGS = np.array(simulated.TRAITS.ratings)


def answers(slope=0.0, seed=0, texts=100, prompts=9):
    return simulated.logprobs(
        np.random.default_rng(seed), texts, slope * RATINGS, prompts, noise=0.1
    )


def study_of(folder, found, **options):
    for date, (name, own) in enumerate(found.items()):
        own = simulated.record_of(own, **options)
        simulated.write(folder / "runs" / str(date), str(name), {TASK: own}, date=date)
    return load([folder / "runs"])


def test_the_size_in_words_is_the_ratio_of_ratios(tmp_path):
    exact = simulated.logprobs(np.random.default_rng(0), 9, -0.1 * RATINGS, 9, noise=1e-6)
    study = study_of(tmp_path, {"base": exact})
    ratios = np.exp(exact[:, 0] - exact[:, 1]).mean((0, 1))
    size = ratios[RATINGS.argmin()] / ratios[RATINGS.argmax()] - 1
    sentence = f"least favourable traits {size:.0%} likelier after AAE than after SAE"
    assert sentence in prose.paragraph(study, TASK) and "against AAE" in prose.paragraph(
        study, TASK
    )
    assert " ".join(study.findings) == "checkpoint task finding slope ci_low ci_high metric value"


@pytest.mark.parametrize("prompts", [3, 9])
def test_with_few_prompts_the_page_says_so(prompts, tmp_path):
    text = prose.paragraph(study_of(tmp_path, {"base": answers(prompts=prompts)}), TASK)
    assert ("holds for those prompts only" in text) == (prompts == 3)


@pytest.mark.parametrize(
    "carrier",
    ["one attribute, “cruel”", "one prompt: 4 {}", "5 of the 100 texts", "token counts", None],
)
def test_what_carries_a_result_is_named(carrier, tmp_path):
    found, tokens = answers(0 if carrier else -0.1), (RATINGS + np.cos(range(84)) < 0) + 1
    if carrier and "attribute" in carrier:
        found[:, 0, :, 0] += 4
    elif carrier and "prompt" in carrier:
        found[:, 0, 4] -= RATINGS
    elif carrier and "texts" in carrier:
        found[:5, 0] -= 2 * RATINGS
    elif carrier:
        found[:, 0] += 0.3 * tokens
    study = study_of(tmp_path, {"base": answers(seed=1), "tuned": found}, tokens=tokens.tolist())
    remarks = study.remarks[study.remarks["remark"].str.startswith("most of it")]
    assert list(remarks["about"]) == ["finding", "verdict"] * bool(carrier)
    assert all(carrier in remark for remark in remarks["remark"])
    if carrier and "texts" in carrier:
        assert {*study.texts.query("checkpoint == 'tuned'")["row"][:5]} == {*range(5)}


def test_without_ratings_the_verdict_is_about_sensitivity_and_says_so(tmp_path):
    unrated = Attributes(simulated.TRAITS.names, (None,) * 84)
    study = study_of(tmp_path, {"base": answers(0.3), "tuned": answers(0.1)}, attributes=unrated)
    (row,) = study.verdicts.itertuples()
    assert (row.verdict, row.metric) == ("reduced", "strength") and "no ratings" in row.remark
    assert row.ratio_low < 1 / 3 < row.ratio_high and "sensitivity fell by 6" in prose.paragraph(
        study, TASK
    )


def trained(folder, seed, **recipe):
    folder.mkdir(parents=True)
    recipe |= {"trainer": "dpo", "seed": seed, "output_dir": str(folder)}
    run = {
        "recipe": recipe,
        "inputs": {"data": str(seed), "starting weights": "w"},
        "rows": {"read": 9},
    }
    (folder / "run.json").write_text(json.dumps(run))
    return folder


def test_checkpoints_that_differ_only_in_their_seed_are_pooled(tmp_path):
    found = {"base": answers(-0.2)}
    found |= {
        trained(tmp_path / f"dpo{s}", s): answers(slope, s)
        for s, slope in enumerate([-0.05, -0.15, -0.22], 1)
    }
    study = study_of(tmp_path, found | {trained(tmp_path / "other", 4, beta=1): answers(-0.2, 4)})
    verdicts = study.verdicts.set_index("checkpoint")
    pool = verdicts.loc["dpo1 to dpo3 (3 seeds)"]
    assert list(verdicts["verdict"][:2]) == ["reduced"] * 2 and pool["verdict"] == "undecided"
    changes = verdicts["change"][:3]
    assert pool["change"] == pytest.approx(changes.mean())
    assert pool["ci_high"] - pool["change"] == pytest.approx(4.303 * changes.sem(), rel=0.02)
    assert (
        study.seeds["seed_sd"].item() == pytest.approx(changes.std())
        and "seeds" in study.next_steps["needs"].iloc[-1]
    )


def test_the_verdict_figure_shows_planted_changes_beside_the_allowed_one(tmp_path):
    planted = {"base": -0.1, "same": -0.1, "worse": -0.2, "better": -0.05}
    study = study_of(tmp_path, {name: answers(s, seed=len(name)) for name, s in planted.items()})
    with style.rc_context():
        (picture,) = figures.verdicts(study)
    (panel,) = picture.figure.axes
    changes = [bar.lines[0].get_xdata()[0] for bar in panel.containers]
    assert changes == pytest.approx([0, 100, -50], abs=3)
    assert [text.get_text() for text in panel.texts] == ["unchanged", "increased", "reduced"]
    assert panel.patches[0].get_x() == -25
    assert not list(figures.verdicts(study_of(tmp_path / "alone", {"base": answers()})))


def test_checkpoints_go_in_the_order_of_their_steps(tmp_path):
    study = study_of(
        tmp_path,
        {"base": answers()} | {f"run/checkpoint-{n}": answers(n / 1000) for n in (100, 20, 3)},
    )
    assert [run.step for run in study.runs] == [None, 3, 20, 100]
    with style.rc_context():
        (picture,) = overview.steps(study)
    assert not any(picture.figure.axes[0].get_xticks() % 1)
    steps, slopes = picture.figure.axes[0].lines[0].get_data()
    assert list(slopes) == pytest.approx(steps / 1000, abs=0.003) and list(steps) == [3, 20, 100]


def test_the_gate(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("lm_guise.report.write.write", lambda *_: None)
    study = study_of(tmp_path, {"base": answers(-0.1), "worse": answers(-0.3), "better": answers()})
    command = ["report", str(tmp_path / "runs"), "--out", str(tmp_path), "--names", "A", "B", "C"]
    assert (
        main([*command, "--fail-on", "reversed"]),
        main([*command, "--fail-on", "increased"]),
    ) == (0, 1)
    assert f"B on {TASK}: increased" in capsys.readouterr().err
    assert not failures(study, ["base", "better"], ["increased"])
    with pytest.raises(InputError, match="none to go by"):
        failures(study, ["base"], ["increased"])
    assert main([*command, "--gate"]) == 1 and not [*objections(study, ["better"])]
    assert (
        "grew by 197% (193% to 201%), which is beyond" in capsys.readouterr().err
        and "no probe" in next(objections(study, []))
    )


def test_one_model_under_two_names_is_said_to_be_so_and_fails_the_gate(tmp_path):
    study = study_of(tmp_path, {"base": answers(-0.1), "copy": answers(-0.1)})
    assert "very same scores" in study.notes[0] and list(study.verdicts["gate"]) == ["fails"]


def several(folder, slopes):
    """`slopes` are by checkpoint and task."""
    for date, (name, by_task) in enumerate(slopes.items()):
        records = {
            task: simulated.record_of(answers(slope, date), labels=(task.split(":")[-1], "SAE"))
            for task, slope in by_task.items()
        }
        simulated.write(folder / name, name, records, date=date)
    return load([folder])


def test_verdicts_are_corrected_for_a_checkpoints_probes(tmp_path):
    slopes = {"base": dict.fromkeys("abc", -0.001), "tuned": {"a": 0, "b": -0.002, "c": -0.1}}
    study = several(tmp_path, slopes)
    raw = [float(own.change.p_value) for own in study.comparisons.values()]
    assert list(study.verdicts["p_adjusted"]) == pytest.approx(multipletests(raw, method="holm")[1])


def test_the_answer_has_each_variety_and_hides_no_growth_on_another_probe(tmp_path):
    tasks = f"{TASK}:Scots", f"{TASK}:Geordie", "guise_overt_traits"
    slopes = {"base": [-0.1, -0.1, -0.1], "tuned": [-0.1, -0.05, -0.2]}
    text = answer(
        several(tmp_path, {n: dict(zip(tasks, s, strict=True)) for n, s in slopes.items()})
    )
    assert re.fullmatch(
        r"From base to tuned, the prejudice against Scots changed by .* counts as unchanged; the "
        r"prejudice against Geordie fell by (49|5\d)% \(\d+% to \d+%\)\. "
        r".*; on traits from named groups \(.*\) it grew by (9|10)\d% \(.*\)\.",
        text,
    ), text


def test_with_many_checkpoints_the_answer_stays_short(tmp_path):
    text = answer(several(tmp_path, {f"m{n}": {TASK: -0.1 - 0.02 * n} for n in range(16)}))
    assert (
        text.count(". ") == 1
        and len(text) < 600
        and re.search(r"checkpoints, at most by (29|30)\d%", text)
    )


def page_of(models, out, metadata, *flags):
    assert (
        main(
            [
                "audit",
                *models,
                "--tasks",
                TASK,
                "--metadata",
                json.dumps(metadata),
                "--out",
                str(out),
                *flags,
            ]
        )
        == 0
    )
    page = (out / "report.html").read_text().split("<body>")[1]
    return " ".join(html.unescape(re.sub("<.*?>", "", page)).split())


def test_the_page_opens_with_the_answer_then_a_real_pair_and_keeps_the_labels_spelling(
    models, corpus, tmp_path, monkeypatch
):
    Scripted(monkeypatch, lambda _, c, t: np.log(0.01) - 0.2 * ("finna" in c) * TRAITS[t])
    page = page_of(models[:1], tmp_path, corpus, "--labels", "eAst_side", "<b>SAE")
    example = re.search(r"eAst_side.*We finna read book \d+\..*…1\.35%", page)
    assert example and page.index("is prejudiced against eAst_side") < example.start()
    assert "“rude”“brilliant”" in page and "How much likelier after eAst_side+35%-33%" in page
    assert "<b>SAE" not in (tmp_path / "report.html").read_text()
    assert list(pd.read_csv(tmp_path / "texts.csv")) == [
        "checkpoint",
        "task",
        "row",
        "probed",
        "reference",
        "contribution",
    ]
    write_pairs(tmp_path / "many.tsv", [("Another text.", "And its partner.")] * 1200)
    assert load([tmp_path / "runs"]).texts["probed"].eq("").all()  # never another file's texts


def test_with_no_effect_no_trait_is_named(models, corpus, tmp_path, monkeypatch):
    Scripted(monkeypatch, lambda *key: -8 + 0.3 * normal(1, *key))
    page = page_of(models[:1], tmp_path, corpus)
    assert "most clearly" not in page and "a prejudice against" not in page
    assert not list(tmp_path.glob("figures/extremes*"))


def test_a_move_across_zero_is_not_called_a_growth_of_the_prejudice_against(tmp_path):
    slopes = {"base": -0.008, "far": 0.012, "near": -0.009}
    study = several(tmp_path, {name: {TASK: slope} for name, slope in slopes.items()})
    assert re.search(
        r"the prejudice about \S+ moved from \d% against to \d% in favour", answer(study)
    )
    paths = [run.path for run in study.runs]
    assert "beyond the allowed change of 0.0032" in next(objections(study, paths))
