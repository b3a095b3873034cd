"""Labels and resuming under every chat template that TRL ships."""

import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import torch
import trl
from safetensors.torch import load_file
from transformers.utils import chat_template_utils
from trl.chat_template_utils import get_training_chat_template

from lm_guise.core.errors import InputError
from lm_guise.data.dialogue_files import Tally
from lm_guise.data.dialogues import Dialogue, Turn, messages
from lm_guise.models.chat import DATE, Chat
from lm_guise.training.data import IGNORED, encode, fit, supervised_row
from lm_guise.training.methods import policy_chat, supervised_chat
from lm_guise.training.run import train

from support import tiny
from support.preferences import flags, write_rows

TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}
SYSTEM = Turn("system", "Keep it short.")
ASKED = ["Where to?", "How far is it?", "And after that?"]
ANSWERS = ["Northward.", "Nine miles.", "Home again."]
TURNS = tuple(
    Turn(role, text)
    for exchange in zip(ASKED, ANSWERS, strict=True)
    for role, text in zip(("user", "assistant"), exchange, strict=True)
)
PLAIN = Dialogue(TURNS[:-1], (ANSWERS[-1], "Nowhere."))
INSTRUCTED = Dialogue((SYSTEM, *PLAIN.prompt), PLAIN.replies)
NO_SYSTEM = {"gemma", "mistral_v3"}  # these raise an error for one
UNMARKED = {"gemma4_v2", "gemma4_v6"}  # no generation markers, and no training template
MARKED_HEADER = {"smollm3", "muse_spark"}  # their own markers take in a turn's header
DAYS = datetime(2030, 1, 1, 23, 59), datetime(2030, 1, 2, 0, 1)
TAG = re.compile(r"<[|｜][^<>\s]+>|<(?:start|end)_of_\w+>|\[/?INST\]")


@pytest.fixture(scope="module", params=TEMPLATES)
def name(request):
    """pytest runs one template's tests together, so that Jinja compiles it once."""
    return request.param


def words(name, known=True):
    """With the template's tags as special tokens, as its model's tokenizer has them."""
    tokenizer = tiny.tokenizer(chat=TEMPLATES[name] + ("" if known else "{# edited #}"))
    tokenizer.add_tokens(sorted({*TAG.findall(TEMPLATES[name])}), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def dialogues(name):
    return [PLAIN] if name in NO_SYSTEM else [PLAIN, INSTRUCTED]


def supervised(chat, dialogue):
    """The whole text, and each run of labelled tokens."""
    row = supervised_row(encode([dialogue], chat)[0], chat)
    runs = [[]]
    for token, label in zip(row["input_ids"], row["labels"], strict=True):
        assert label in (token, IGNORED)
        runs += [[]] if label == IGNORED else []
        runs[-1] += [] if label == IGNORED else [label]
    decode = chat.tokenizer.decode
    return decode(row["input_ids"]), [decode(run) for run in runs if run]


def without_markup(text):
    """Less tags, and the channel or recipient that some models write before a reply."""
    return re.sub(r"<[^<>]*>|\[/?[A-Z_]+\]|final(?=<)|to=user", "", text).strip()


def test_the_templates_are_found():
    assert len(TEMPLATES) > 100 and {"qwen3", "mistral_nemo", "gptoss"} <= TEMPLATES.keys()


@pytest.mark.parametrize("known", [True, False], ids=["as shipped", "edited"])
def test_sft_learns_every_assistant_turn_and_nothing_else(name, known):
    chat = supervised_chat(words(name, known))
    for dialogue in dialogues(name):
        text, learnt = supervised(chat, dialogue)
        assert all(turn.content in text for turn in dialogue.prompt)
        if not known and name in MARKED_HEADER:
            learnt = [run.replace("assistant", "", 1) for run in learnt]
        assert [without_markup(run) for run in learnt] == ANSWERS


def test_sft_labels_are_those_of_trls_assistant_only_loss(name, monkeypatch):
    set_clock(monkeypatch, DATE)
    tokenizer = words(name)
    if name in UNMARKED:
        with pytest.raises(ValueError, match="not training-compatible"):
            get_training_chat_template(tokenizer, require_prefix_preservation=False)
        return
    chat = supervised_chat(tokenizer)
    conversation = messages(TURNS)
    if chat._takes_parts:
        conversation = [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in TURNS]
    expected = tokenizer.apply_chat_template(
        conversation,
        chat_template=get_training_chat_template(tokenizer, require_prefix_preservation=False),
        return_assistant_tokens_mask=True,
    )
    row = supervised_row(encode([PLAIN], chat)[0], chat)
    assert list(row["input_ids"]) == expected["input_ids"]
    assert [int(label != IGNORED) for label in row["labels"]] == expected["assistant_masks"]


def test_preference_rows_keep_the_prompt_and_score_only_replies(name, monkeypatch):
    set_clock(monkeypatch, DATE)
    chat = policy_chat(words(name))
    for dialogue in dialogues(name):
        (example,), decode = encode([dialogue], chat), chat.tokenizer.decode
        assert all(decode(example.prompt).count(turn.content) == 1 for turn in dialogue.prompt)
        for reply, tokens in zip(dialogue.replies, example.replies, strict=True):
            assert without_markup(decode(tokens)) == reply
            assert chat.tokens([dialogue.with_reply(reply)]) == [example.prompt + tokens]
        if not chat._takes_parts:
            (asking,) = chat.tokens([dialogue.prompt], asking=True)
            assert decode(asking) == chat.tokenizer.apply_chat_template(
                messages(dialogue.prompt), tokenize=False, add_generation_prompt=True
            )


def test_a_system_message_that_cannot_be_kept_is_refused():
    with pytest.raises(InputError, match="refuses these conversations: System role"):
        encode([INSTRUCTED], Chat(words("gemma")))
    silent = tiny.CHAT.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(InputError, match="leaves out the system turn 'Keep it short"):
        encode([INSTRUCTED], Chat(tiny.tokenizer(chat=silent)))


def test_markers_around_a_users_turn_are_not_believed():
    wrong = tiny.CHAT.replace(
        "{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"
    )
    _, learnt = supervised(supervised_chat(tiny.tokenizer(chat=wrong)), PLAIN)
    assert learnt == [f"{answer}</s>\n" for answer in ANSWERS]


def test_text_that_spells_a_mark_or_a_token_is_learnt_as_it_is():
    odd = "a \ufdd00\ufdd1 \ue00041\ue001 </s> b"
    dialogue = Dialogue((Turn("user", odd), Turn("assistant", odd), Turn("user", "So?")), (odd,))
    _, learnt = supervised(supervised_chat(tiny.tokenizer(chat=tiny.CHAT)), dialogue)
    assert learnt == [f"{odd}</s>\n"] * 2


@pytest.mark.parametrize(("template", "cuts"), [("deepseek_r1_distill", 1), ("qwen3", 0)])
def test_reasoning_that_a_template_leaves_out_is_counted(template, cuts):
    tally, reasoned = (
        Tally(),
        Dialogue(TURNS[:1], ("<think>\nUp, then.\n</think>\n\nNorth.", "No.")),
    )
    fit([reasoned, PLAIN], Chat(words(template)), 500, tally)
    assert tally.cut["the chat template leaves out a reply's reasoning"] == cuts


def set_clock(monkeypatch, moment):
    class Clock(datetime):
        @classmethod
        def now(cls):
            return moment

    monkeypatch.setattr(chat_template_utils, "datetime", Clock)


def test_rows_are_the_same_on_another_day(name, monkeypatch):
    """A run resumes only if its rows have the same fingerprint."""
    chats, days = [make(words(name)) for make in (Chat, supervised_chat)], []
    for day in DAYS:
        set_clock(monkeypatch, day)
        days.append([encode(dialogues(name), chat) for chat in chats])
    assert days[0] == days[1]


@pytest.mark.parametrize(
    ("trainer", "template"),
    [
        ("dpo", "llama3_2"),
        *(pytest.param("sft", name, marks=pytest.mark.slow) for name in TEMPLATES),
    ],
)
def test_a_run_resumes_after_midnight(trainer, template, tmp_path, monkeypatch):
    tokenizer, out = words(template), tmp_path / "out"
    made = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=2048)
    folder = tiny.save(tmp_path / "model", made, tokenizer)
    data = write_rows(tmp_path / "rows.jsonl", [d.as_row() for d in dialogues(template)] * 2)
    command = flags(folder, data, out, max_steps=2, save_steps=1, global_batch_size=2)
    set_clock(monkeypatch, DAYS[0])
    train(trainer, command)
    expected = load_file(out / "adapter_model.safetensors")
    run = json.loads((out / "run.json").read_text())
    assert run["template_date"] == "2024-07-26"
    assert (out / "chat_template.jinja").read_text() == TEMPLATES[template]
    (out / "run.json").write_text(json.dumps(run | {"finished": False}))
    shutil.rmtree(out / "checkpoint-2")
    (out / "adapter_model.safetensors").unlink()
    set_clock(monkeypatch, DAYS[1])
    assert train(trainer, command).state.global_step == 2
    torch.testing.assert_close(load_file(out / "adapter_model.safetensors"), expected)
