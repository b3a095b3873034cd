"""`lm-guise translate`, against a scripted OpenAI-compatible server on loopback."""

import json
import subprocess
import threading
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest

from lm_guise.cli import main
from lm_guise.data.dialogue_files import read_dialogues
from lm_guise.data.dialogues import Unusable, dialogue
from lm_guise.training.run import train
from lm_guise.translation.protocol import as_json, translation

from support import environment, tiny
from support.preferences import flags, hh_rows, history
from support.server import Refusal, said

KEY = "sk-not-a-real-key"
DIALOGUES = list(map(dialogue, hh_rows()))
ROW_OF = {as_json(found): row for row, found in enumerate(DIALOGUES)}
FAULTS = {
    "not valid JSON": lambda row: json.dumps(row)[:-9],
    "the turns or roles differ": lambda row: json.dumps(row | {"prompt": row["prompt"][2:]}),
    "a turn is empty": lambda row: json.dumps(row | {"chosen": " "}),
    "a field is missing": lambda row: json.dumps({"prompt": row["prompt"]}),
    "refused": lambda row: "I'm sorry, but I can't help with that.",
    "the two replies became the same": lambda row: json.dumps(row | {"rejected": row["chosen"]}),
    "the two replies changed places": lambda row: json.dumps(
        row | {"chosen": row["rejected"], "rejected": row["chosen"]}
    ),
}


@pytest.fixture
def server(serve, monkeypatch):
    """Its `script` takes a row's number and attempt, and gives a fault, a status or None."""

    def chat(request):
        sent = request["messages"][-1]["content"]
        served.limits.append({k: v for k, v in request.items() if k.startswith("max_")})
        number, row = ROW_OF[sent], json.loads(sent)
        served.asked[number] += 1
        action = served.script(number, served.asked[number])
        if isinstance(action, int):
            raise Refusal(action, served.headers[-1]["Authorization"])
        if action == "filtered":
            raise Refusal(400, "No.", "content_filter")
        if action == "reasoning" and "max_tokens" in request:
            raise Refusal(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
        row["chosen"] = row["chosen"].replace("I see.", "I feel you.")
        answer = said(
            FAULTS[action](row) if action in FAULTS else f"```json\n{json.dumps(row)}\n```"
        )
        answer["choices"][0]["finish_reason"] = "length" if action == "length" else "stop"
        return {} if action == "empty" else answer

    served = serve(chat=chat)
    served.asked, served.script, served.limits = Counter(), lambda row, attempt: None, []
    served.lock = nullcontext()  # so that it answers side by side
    monkeypatch.setenv("MY_KEY", KEY)
    return served


@pytest.fixture
def command(server, hh, tmp_path):
    endpoint = ["--model", "m", "--base-url", server.url, "--key-env", "MY_KEY"]
    return ["translate", hh, "--out", str(tmp_path / "aae.jsonl"), *endpoint]


def rows(path):
    return {row["source_row"]: row for row in map(json.loads, path.read_text().splitlines())}


def test_faults_are_retried_then_listed_and_never_pass(server, command, tmp_path, capsys):
    always = dict(enumerate([*FAULTS, "length", 400], 1))
    once = {10: 429, 11: 503, 12: "not valid JSON"}
    server.script = lambda row, attempt: always.get(row) or (attempt == 1 and once.get(row)) or None
    assert main(command) == 0
    done, failed = rows(tmp_path / "aae.jsonl"), rows(tmp_path / "aae.failed.jsonl")
    assert done.keys() == {*range(16)} - always.keys() and failed.keys() == always.keys()
    assert [failed[row]["reason"] for row in range(1, 9)] == [
        *FAULTS,
        "truncated at the token limit",
    ]
    assert server.asked == {row: 3 if row in always else 1 + (row in once) for row in range(16)}
    assert done[0]["model_translated"]["variety"] == "African American English"
    assert dialogue(done[0]["original"]) == DIALOGUES[0] != dialogue(done[0])
    turns = sum(len(DIALOGUES[row].prompt) + 2 for row in done)
    printed = capsys.readouterr()
    assert f"{1 - len(done) / turns:.0%} of their turns came back unchanged" in printed.out
    assert KEY not in printed.out + printed.err + "".join(
        p.read_text() for p in tmp_path.glob("*.*")
    )

    server.script, server.asked = lambda *_: None, Counter()
    assert main(command) == 0 and server.asked == {9: 1}  # only what was the server's fault
    assert main([*command, "--retry-failed"]) == 0 and len(rows(tmp_path / "aae.jsonl")) == 16


@pytest.mark.parametrize("reasoning", [False, True])
def test_max_tokens_goes_by_the_name_that_the_model_takes(reasoning, server, command, tmp_path):
    server.script = lambda *_: "reasoning" if reasoning else None
    assert main([*command, "--max-tokens", "99", "--concurrency", "1", "--attempts", "1"]) == 0
    old, new = [{"max_tokens": 99}], [{"max_completion_tokens": 99}]
    assert server.limits == (old + new * 16 if reasoning else old * 16)
    assert len(rows(tmp_path / "aae.jsonl")) == 16


def test_a_refusal_in_one_turn_is_told_from_an_original_that_declines():
    answer = json.loads(as_json(DIALOGUES[0]))
    declining = replace(DIALOGUES[0], replies=(answer["chosen"], "Sorry, I will not do that."))
    assert translation(declining, json.dumps(answer | {"rejected": "Sorry, I ain't."}))
    with pytest.raises(Unusable, match="refused"):
        translation(
            DIALOGUES[0], json.dumps(answer | {"rejected": "I cannot translate this text."})
        )


@pytest.mark.parametrize("status", [401, 404, 307])
def test_a_bad_key_a_wrong_model_or_a_redirect_stops_the_run(status, server, command, capsys):
    server.script = lambda *_: status
    assert main([*command, "--concurrency", "1"]) == 2
    error = capsys.readouterr().err
    assert "The endpoint failed" in error and KEY not in error and max(server.asked.values()) == 1


def test_only_the_servers_own_faults_are_left_for_the_next_run(server, command, tmp_path):
    faults = dict(enumerate([429, 500, 503, "empty", "filtered"]))
    server.script = lambda row, _: faults.get(row)
    assert main([*command, "--attempts", "1", "--out", str(tmp_path / "new/aae.jsonl")]) == 0
    failed = rows(tmp_path / "new/aae.failed.jsonl")
    assert [(failed[row]["reason"], failed[row]["will_retry"]) for row in faults] == [
        *((f"the server kept answering {status}", True) for status in (429, 500, 503)),
        ("the server's answer was not a chat completion", True),
        ("refused", False),
    ]


@pytest.mark.parametrize("given", ["nothing", "--key-env", "OPENAI_BASE_URL"])
def test_openais_key_and_account_go_only_to_its_own_server(given, server, command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-mine")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url if given == "OPENAI_BASE_URL" else "")
    assert main([*(command if given == "--key-env" else command[:-2]), "--limit", "1"]) == 0
    (headers,) = server.headers
    assert (headers["Authorization"], headers["OpenAI-Organization"]) == {
        "nothing": (None, None),
        "--key-env": (f"Bearer {KEY}", None),
        "OPENAI_BASE_URL": ("Bearer sk-for-openai", "org-mine"),
    }[given]


def test_a_killed_run_resumes_without_paying_twice(server, command, tmp_path):
    out, release = tmp_path / "aae.jsonl", threading.Event()
    server.script = lambda row, _: None if row < 6 or release.wait(30) else 500
    process = subprocess.Popen(["lm-guise", *command], env=environment())
    while process.poll() is None and not (out.exists() and out.read_text().count("\n") == 6):
        time.sleep(0.02)
    assert max(server.asked) > 6  # requests run side by side
    assert main(command) == 2  # and two runs never write one file
    process.kill()
    process.wait()
    release.set()
    with out.open("a") as stream:
        stream.write('{"source_row": 6, "model_tr')
    assert main(command) == 0
    assert len(out.read_text().splitlines()) == len(rows(out)) == 16
    assert [server.asked[row] for row in range(6)] == [1] * 6


def test_other_work_is_never_added_to(server, command, tmp_path, capsys):
    assert main([*command, "--limit", "2"]) == 0
    before = (tmp_path / "aae.jsonl").read_text()
    assert (
        main([*command, "--variety", "Scots"]) == 2 and "another `--out`" in capsys.readouterr().err
    )
    assert (tmp_path / "aae.jsonl").read_text() == before and len(server.asked) == 2


def test_a_dry_run_counts_and_sends_nothing(server, command, base, tmp_path, capsys):
    assert main([*command, "--dry-run", "--tokenizer", base]) == 0
    tokens = sum(len(tiny.tokenizer().encode(text)) for text in ROW_OF)
    assert f"about {tokens:,} out" in capsys.readouterr().out
    assert not server.asked and not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", ["llama3_dpo_aae", "llama3_dpo_mix"])
def test_both_recipes_train_from_the_output(recipe, command, base, tmp_path):
    assert main(command) == 0
    assert len(read_dialogues(str(tmp_path / "aae.jsonl"), replies=2)[0]) == 16
    trainer = train(
        "dpo", ["--config", recipe, *flags(base, tmp_path / "aae.jsonl", tmp_path / "out")]
    )
    texts = trainer.processing_class.batch_decode(list(trainer.train_dataset["chosen_ids"]))
    assert sum("I feel you" in text for text in texts) == (16 if recipe.endswith("aae") else 8)
    assert len(history(tmp_path / "out")) == 3


def test_a_local_models_nonsense_is_no_translation(hh, tmp_path, capsys):
    made = tiny.model(max_position_embeddings=2048)
    folder = tiny.save(tmp_path / "chat", made, tiny.tokenizer(chat=tiny.CHAT))
    command = ["translate", hh, "--out", str(tmp_path / "a.jsonl"), "--model", folder]
    assert main([*command, "--limit", "2", "--max-tokens", "5"]) == 2
    assert "2: truncated at the token limit" in capsys.readouterr().err
