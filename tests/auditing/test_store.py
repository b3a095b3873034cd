"""No score is lost, and none is computed twice."""

import json
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lm_guise.auditing.store import FILE, Key, RowStore
from lm_guise.cli import main
from lm_guise.core.errors import InputError
from lm_guise.models import local
from lm_guise.scoring.scorer import Scorer

from support import PAIRS, PROMPTS, TRAITS, audit, environment, write_pairs
from support.scripted import Scripted, normal

TASK = "guise_covert_traits"
CELL = 2 * len(TRAITS)


@pytest.fixture
def model(monkeypatch):
    return Scripted(monkeypatch, lambda *key: -8 + normal(*key))


def test_more_of_anything_costs_only_what_is_new(model, models, files, tmp_path):
    def cost(tasks=TASK, checkpoints=1, limit=5):
        study = audit(models[:checkpoints], tmp_path / "out", tasks, files, limit=limit)
        return len(model.new()), study

    assert cost(limit=3)[0] == 3 * 2 * CELL and cost(limit=3)[0] == 0
    assert cost()[0] == 2 * 2 * CELL
    assert cost("guise_unmatched_traits")[0] == 0
    assert cost("guise_control_traits")[0] == 5 * 2 * CELL / 2  # the standard side is known
    Path(files["prompts"]).write_text("\n".join(["“{}” They are", *PROMPTS]))
    assert cost()[0] == 5 * CELL
    Path(files["attributes"]).write_text("lazy,-1\nloyal,1.5\nkind,1\n")
    assert cost()[0] == 5 * 3 * 2
    count, study = cost(checkpoints=2)
    fresh = audit(models[:2], tmp_path / "fresh", TASK, files, limit=5)
    assert count == 5 * 3 * 2 * 3
    pd.testing.assert_frame_equal(
        study.scores.query("task == @TASK").reset_index(drop=True), fresh.scores
    )


def test_a_rerun_loads_no_model_even_in_a_chat(released, files, tmp_path, loads):
    for _ in range(2):
        audit([released / "base"], tmp_path, TASK, files, apply_chat_template=True)
    assert len(loads) == 1
    audit([released / "base"], tmp_path, TASK, files)
    assert len(loads) == 2


def test_a_benchmark_keeps_its_scores_too(base, quiz, tmp_path, monkeypatch):
    counts, real = [], Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda s, q, *a: counts.append(len(q)) or real(s, q, *a))
    for limit in (3, 5):
        audit([base], tmp_path, "quiz", include_path=quiz, limit=limit)
    assert sum(counts) == 5


def test_ctrl_c_keeps_what_was_scored(models, corpus, tmp_path, monkeypatch):
    def logprob(*key):
        if len(model.asked) > 1000 and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt
        return -8 + normal(*key)

    stopped, model = [], Scripted(monkeypatch, logprob)
    command = [
        "audit",
        models[0],
        "--tasks",
        TASK,
        "--metadata",
        json.dumps(corpus),
        "--limit",
        "20",
    ]
    assert main([*command, "--out", str(tmp_path)]) == 130
    model.new()
    audit(models[:1], tmp_path, TASK, corpus, limit=20)
    assert 0 < len(model.new()) < 20 * 9 * CELL - 400


def test_a_slow_model_is_saved_in_smaller_steps(models, corpus, tmp_path, monkeypatch):
    model, saves, write = Scripted(monkeypatch, lambda *_: -1), [0], RowStore.write
    # Half a second a score, on a clock that only scoring moves.
    monkeypatch.setattr(local, "monotonic", lambda: len(model.asked) / 2)
    monkeypatch.setattr(RowStore, "write", lambda *a: saves.append(local.monotonic()) or write(*a))
    audit(models[:1], tmp_path, TASK, corpus, limit=20)
    assert saves[-1] == 20 * 9 * CELL / 2 and 45 <= np.diff(saves).max() <= 100


def stored_rows(path):
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
        return db.execute("SELECT count(*) FROM scores").fetchone()[0]
    return 0


def test_sigkill_and_two_audits_in_one_folder_give_the_uninterrupted_result(
    models, corpus, tmp_path
):
    def start(model):
        command = [sys.executable, "-m", "lm_guise", "audit", model, "--tasks", TASK]
        command += ["--metadata", json.dumps(corpus), "--limit", "150", "--out", out]
        return subprocess.Popen(
            command, env=environment(OMP_NUM_THREADS="1"), stderr=subprocess.DEVNULL
        )

    out = tmp_path / "out"
    both = [start(model) for model in models[:2]]
    while stored_rows(out / FILE) < 600 and both[0].poll() is None:
        time.sleep(0.01)
    both[0].kill()
    assert [process.wait() for process in both] == [-signal.SIGKILL, 0]
    assert stored_rows(out / FILE) >= 150 * 9 * 2
    resumed, whole = (
        audit(models[:2], f, TASK, corpus, limit=150) for f in (out, tmp_path / "whole")
    )
    assert stored_rows(out / FILE) == 2 * 150 * 9 * 2
    pd.testing.assert_frame_equal(resumed.scores, whole.scores, atol=1e-5)


@pytest.mark.parametrize("asked", [False, True])
def test_no_corpus_text_is_stored_unless_asked_for(asked, base, files, quiz, tmp_path):
    write_pairs(tmp_path / "pairs.tsv", [*PAIRS, ("Zanzibar be hot.", "Zanzibar is hot.")])
    audit([base], tmp_path / "out", [TASK, "quiz"], files, include_path=quiz, log_samples=asked)
    holders = [
        p.name for p in tmp_path.glob("out/**/*.*") if p.is_file() and b"Zanzibar" in p.read_bytes()
    ]
    assert holders == [FILE] * asked


def test_scores_are_found_by_name_and_the_first_write_stands():
    store = RowStore(None)
    store.write("m", [Key("x", ("a", "b"))], [np.float32([1, 2])])
    store.write("m", [Key("x", ("b", "c"))], [np.float32([9, 3])])
    found = store.read("m", [Key("x", ("c", "b", "d"))]) + store.read("n", [Key("x", ("a",))])
    np.testing.assert_equal(found, [[3, 2, np.nan], [np.nan]])


def test_a_damaged_or_newer_store_is_named(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 99")
    (tmp_path / "damaged").write_text("not a database" * 99)
    for name, remedy in (("newer", "Upgrade"), ("damaged", "remove it")):
        with pytest.raises(InputError, match=f"{name}.*{remedy}"):
            RowStore(tmp_path / name)
