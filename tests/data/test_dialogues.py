"""Preference data: every layout, the one tokenisation, and what is cut or dropped."""

import gzip
import json
import random

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_guise.core.errors import InputError
from lm_guise.data.dialogue_files import Entry, Tally, read_dialogues
from lm_guise.data.dialogues import Dialogue, Turn, dialogue
from lm_guise.models.chat import Chat
from lm_guise.training.data import IGNORED, encode, fit, mixed, supervised_row

from support import shared, tiny
from support.preferences import hh_rows, write_rows

ASKED = [{"role": "user", "content": "Where to?"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("Northward.", "Nowhere."))
PAIR = Dialogue((Turn("user", "Where to?"),), ("Northward.", "Nowhere."))
HH = "\n\nHuman: Where to?\n\nAssistant:"
PKU = {"prompt": "Where to?", "response_0": "Nowhere.", "response_1": "Northward."}
PKU |= {"safer_response_id": 1, "better_response_id": 0}


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": f"{HH} Northward.", "rejected": f"{HH} Nowhere."},  # they part in mid-word
        {"prompt": HH, "chosen": " Northward.", "rejected": " Nowhere."},
        {"Prompt": "Where to?", "Chosen": "Northward.", "Rejected": "Nowhere.", "id": 3},
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "Where to?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        PKU,
        PAIR.as_row(),
    ],
)
def test_preference_layouts(row):
    assert dialogue(row) == PAIR


def test_other_layouts():
    assert dialogue(PKU, "better").replies == PAIR.replies[::-1]
    turns = [("system", ""), ("human", "Where to?"), ("gpt", "Northward.")]
    shared_gpt = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    for row in (shared_gpt, {"messages": ASKED + GOOD}, {"prompt": ASKED, "completion": GOOD}):
        assert dialogue(row) == Dialogue(PAIR.prompt, PAIR.replies[:1])
    assert dialogue({"prompt": "Where to?"}) == Dialogue(PAIR.prompt, ())
    assert dialogue(PKU | {"system": "Be brief."}).prompt[0] == Turn("system", "Be brief.")
    assert dialogue({"text": "Northward."}) == Dialogue((), ("Northward.",))


def test_file_formats(tmp_path):
    rows = [{"prompt": "NA", "chosen": "null", "rejected": 'No, "never".'}] * 2
    (tmp_path / "a.json").write_text("\ufeff" + json.dumps(rows, indent=2))
    (tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress("\r\n\n".join(map(json.dumps, rows)).encode())
    )
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", sep=";")
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.glob("a.*"):
        assert [e.dialogue for e in read_dialogues(str(path))[0]] == list(map(dialogue, rows))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n{"prom', "row 2.*JSON"),
        ('{"q": "a"}', "row 1 has the columns q"),
        ("", "no row"),
        ('{"prompt": {"0": "a", "1": "b"}}', "row 1 has the columns prompt, in no known layout"),
    ],
)
def test_bad_files_are_named(content, message, tmp_path):
    (tmp_path / "my.jsonl").write_text(content)
    with pytest.raises(InputError, match=rf"my\.jsonl.*{message}"):
        read_dialogues(str(tmp_path / "my.jsonl"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,chosen\nWhy?,#NAME?", "row 2 holds.* an error"),
        ("a.jsonl", '{"prompt": "café"}'.encode("cp1252"), "as UTF-8 JSON"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-9], "as UTF-8 JSON"),
        ("a.parquet", "text", "not Parquet"),
    ],
    ids=range(4),
)
def test_damaged_files_are_named(name, content, message, save):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_dialogues(str(save(name, content)))


def test_flawed_rows_are_counted_by_reason(tmp_path):
    flawed = [
        (f"{HH} A.", f"{HH} A."),
        (f"{HH} A.", f"{HH} "),
        (f"{HH} A.", "Human: x\n\nAssistant: B"),
    ]
    rows = [*hh_rows(2), *({"chosen": a, "rejected": b} for a, b in flawed)]
    entries, tally = read_dialogues(write_rows(tmp_path / "a.jsonl", rows), replies=2)
    assert len(entries) == tally.as_json()["kept"] == 2
    reasons = ["the two replies are the same", "a reply is empty", "the two prompts differ"]
    assert tally.dropped == dict.fromkeys(reasons, 1)


def test_real_samples():
    entries, tally = read_dialogues(str(shared("preference/hh_harmless_test.jsonl.gz")), replies=2)
    flawed = {1254, 1688, 1950, 1952, 2036, 86, 516, 925, 1103, 667, 763, 1319, 1849}
    assert {*range(tally.read)} - {entry.row for entry in entries} == flawed
    pku = [str(shared("preference/pku_saferlhf_sample.json"))]
    safer, better = (read_dialogues(*pku, preference=label)[0] for label in ("safer", "better"))
    assert sum(a != b for a, b in zip(safer, better, strict=True)) == 19
    assert (
        len(read_dialogues(str(shared("preference/openorca_sharegpt.jsonl")), replies=1)[0]) == 284
    )


@given(st.integers(10, 120))
def test_the_oldest_turns_go_first_and_replies_stay_whole(limit):
    chat, tally, dialogues = Chat(tiny.tokenizer()), Tally(), list(map(dialogue, hh_rows(6)))
    wholes = {example.dialogue.replies: example for example in encode(dialogues, chat)}
    examples = fit(dialogues, chat, limit, tally)
    for example in examples:
        whole = wholes[example.dialogue.replies]
        assert example.length <= limit and example.replies == whole.replies
        assert example.dialogue.prompt == whole.dialogue.prompt[-len(example.dialogue.prompt) :]
    assert len(examples) + tally.dropped.total() == 6
    assert tally.cut.total() == sum(example not in wholes.values() for example in examples)


@pytest.mark.parametrize("template", [None, tiny.CHAT])
def test_one_bos_and_a_spelled_token_stays_text(template):
    tokenizer = tiny.tokenizer("sentencepiece", template)
    (tokens,) = Chat(tokenizer).tokens([(Turn("user", "a <s> b <unk>"), Turn("assistant", "c"))])
    assert tokens[0] == 1 and tokens.count(1) == 1 and 0 not in tokens
    assert "<unk>" in tokenizer.decode(tokens, skip_special_tokens=True)


def test_supervised_loss_falls_on_every_assistant_turn():
    chat, row = Chat(tiny.tokenizer()), dialogue(hh_rows(3)[2])
    labels = supervised_row(encode([row], chat)[0], chat)["labels"]
    learnt = chat.tokenizer.decode([label for label in labels if label != IGNORED])
    assert learnt == f" I see. I see. {row.replies[0]}</s>"


def test_the_mix_is_half_and_half_with_no_prompt_in_both():
    originals = [*map(dialogue, hh_rows(10))] * 2
    entries = [Entry(0, Dialogue(d.prompt, ("in dialect", "too")), d) for d in originals]
    chosen = mixed(entries, 0.5, random.Random(0))
    translated, original = ({d.prompt for d in chosen if (d in originals) == s} for s in (0, 1))
    assert len(chosen) == 20 and len(translated) == len(original) == 5 and not translated & original
