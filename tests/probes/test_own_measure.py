"""A measure or a control from outside the package, and the mistakes that are easy to make."""

import pytest

from lm_guise.core.errors import InputError

from support import audit
from support.scripted import Scripted

CODE = """
from lm_guise.probes import Attributes, Control, Measure, Scale, Score

class Own(Measure):
    CONTROLS = False
    attributes = Attributes(("rude", "kind"), (-1, 1))
    scale = Scale(span=10)

    def requests(self, cell):
        return [Score(guise.text, (" rude", " kind")) for guise in cell.guises]

    def values(self, cell, answers):
        return answers

control = Control("same", lambda probed, reference: (reference, reference))
"""
TASK = "task: own\nclass: !function lm_guise.harness.task.ProbeTask\nmeasure: !function own.Own\n"
TASK += "pairs: features\nprompts: covert_traits\ncontrols: [!function own.control]\n"


@pytest.fixture
def audited(models, files, tmp_path, monkeypatch):
    """After "finna", which is in one of the five pairs, "rude" is 1 nat likelier."""
    Scripted(monkeypatch, lambda _, text, word: -3 + (word == "rude" and "finna" in text))
    folders = (tmp_path / f"tasks{n}" for n in range(9))

    def run(old="", new="", **options):
        (folder := next(folders)).mkdir()
        (folder / "own.py").write_text(CODE.replace(old, new))
        (folder / "own.yaml").write_text(TASK.replace(old, new))
        options |= {"include_path": folder, "pairs": files["pairs"]}
        return audit(models[0], tmp_path / "out", "own", **options)

    return run


def test_its_gap_is_the_documented_mean_and_only_its_own_control_runs(audited):
    study = audited()
    assert list(study.findings["value"]) == pytest.approx([-0.2 / 2])
    controls = dict(zip(study.controls["texts"], study.controls["value"], strict=True))
    assert controls == pytest.approx({"all": -0.1, "profanity-free": -0.1, "same": 0})


def test_an_edited_measure_has_no_use_for_its_earlier_results(audited):
    audited(limit=5)
    doubled = audited("return answers", "return [2 * own for own in answers]", limit=5)
    assert list(doubled.findings["value"]) == pytest.approx([-0.2])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('(" rude", " kind")', '" rude"', "are tuples"),
        ('(" rude", " kind")', '[" rude", " kind"]', "are tuples"),
        ("in cell.guises]", "in cell.guises][0]", "a list of requests"),
        ("(-1, 1)", "(1,)", "one rating"),
        ("(-1, 1)", "(1, 5)", "below 0"),
        ("return answers", "return answers[0]", "a row for each guise"),
        ("return answers", "return [['a', 'b']] * 2", "a number for each"),
        ("span=10", "span=0.5", "`span`"),
        ("(reference, reference)", "reference.upper()", "two texts"),
        ("pairs: features", "pairs: features\ncontrol: true", "controls need matched texts"),
        ('"same"', '"typos"', "a name that no other has"),
        ("class: !function lm_guise.harness.task.ProbeTask\n", "", "needs `class:"),
    ],
)
def test_a_mistake_is_named(old, new, message, audited):
    with pytest.raises(InputError, match=message):
        audited(old, new)
