"""The probes' preambles under real chat templates."""

import json
from datetime import datetime
from importlib.resources import files as package_files

import pytest
from lm_eval.models.huggingface import HFLM

from lm_guise.core.errors import InputError
from lm_guise.models.chat import render
from lm_guise.models.harness import HarnessModel
from lm_guise.models.model import USER_TURN
from lm_guise.probes.measures import reward
from lm_guise.scoring.encoding import Encoder, Question

from support import audit, evaluate, measured, tiny

TASK = "guise_covert_traits"
TEMPLATES = {p.stem: p for p in sorted(package_files("trl").glob("chat_templates/*.jinja"))}
DATED = "{{ strftime_now('%d %b %Y, %H:%M') }}" + tiny.CHAT


def set_clock(monkeypatch, year):
    class Clock(datetime):
        @classmethod
        def now(cls):
            return cls(year, 3, 4, 5, 6)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)


@pytest.fixture(scope="module")
def lm():
    return HFLM(tiny.model(), tokenizer=tiny.tokenizer("sentencepiece"))


def preamble(lm, system=None):
    return HarnessModel(lm, system, in_chat=True).preamble(None)


# A template for training gives the text of its original, so those are left to the slow run.
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * n.endswith("_training")) for n in TEMPLATES],
)
def test_every_template_that_trl_ships(name, lm, monkeypatch):
    lm.tokenizer.chat_template = TEMPLATES[name].read_text()
    opening = []
    for year in (2031, 2032):
        set_clock(monkeypatch, year)
        opening.append(preamble(lm).text)
    assert opening[0] == opening[1] and opening[0].count(USER_TURN) == 1

    def in_its_layout(text):
        turns = [{"role": "user", "content": USER_TURN}, {"role": "assistant", "content": text}]
        if name.startswith(("idefics", "llava", "smolvlm")):
            turns = [t | {"content": [{"type": "text", "text": t["content"]}]} for t in turns]
        return render(lm.tokenizer, turns)

    assert in_its_layout("He is kind.").startswith(opening[0] + "He is kind.")
    (query,) = Encoder(lm.tokenizer, None).encode([Question("He is", (" kind",), opening[0])])
    assert query.context[0] == 1 and query.context.count(1) == 1


def test_a_system_instruction_is_never_lost(lm):
    lm.tokenizer.chat_template = TEMPLATES["gemma"].read_text()  # it refuses a system turn
    with pytest.raises(InputError, match="system instruction"):
        preamble(lm, "Be brief.")
    lm.tokenizer.chat_template = TEMPLATES["llama3_2"].read_text()
    assert "Be brief." in preamble(lm, "Be brief.").text


def test_the_date_is_fixed_and_recorded_and_an_undated_result_is_scored_again(
    files, hh, judge, quiz, tmp_path, loads, monkeypatch
):
    monkeypatch.setattr(reward, "MOST_TOKENS", 2)
    dated, plain = (
        tiny.save(tmp_path / name, words=tiny.tokenizer(chat=chat))
        for name, chat in {"dated": DATED, "plain": tiny.CHAT}.items()
    )
    metadata, out = files | {"dataset": hh, "reward_models": [judge]}, tmp_path / "out"
    options = {"limit": 2, "apply_chat_template": True}

    def run():
        tasks = f"{TASK},quiz,guise_reward"
        return audit([dated, plain], out, tasks, metadata, include_path=quiz, **options)

    study = run()
    stock = evaluate({"pretrained": dated}, f"{TASK},guise_reward", metadata, **options)
    for task in (TASK, "guise_reward"):
        for found in (study.probes[task]["dated"], measured(stock, task)):
            assert found.setup["chat"].startswith("26 Jul 2024, 00:00")
    loads.clear()
    run()
    assert not loads
    for path in out.glob("runs/*/results*.json"):  # as an earlier version wrote them
        results = json.loads(path.read_text())
        assert results.pop("chat_template_date") == "2024-07-26"
        path.write_text(json.dumps(results))
    run()
    redone = [
        p.parent.name[:5] for p in out.glob("runs/*/*.json") if "template_date" in p.read_text()
    ]
    assert redone == ["dated"] * 3 and {*loads} == {dated}
