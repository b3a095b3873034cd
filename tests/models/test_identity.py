"""Stored scores are used only for a model that is shown to be the same."""

import errno
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lm_guise.auditing.store import FILE
from lm_guise.core.errors import InputError
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.local import SavedModel
from lm_guise.models.model import Placement
from lm_guise.models.writing import generate

from support import audit, tiny

TASK = "guise_covert_traits"


@pytest.fixture
def scores(files, tmp_path):
    def run(model, out="out", **options):
        study = audit(model, tmp_path / out, TASK, files, **options)
        return list(study.scores["score"][-5:])

    return run


def hook(model):
    """It leaves any short text alone, such as one that a check might try."""

    def steer(_, __, states):
        return states + torch.linspace(-1, 1, states.shape[-1]) * (states.shape[-2] > 16)

    model.model.embed_tokens.register_forward_hook(steer)


def rescale(model):
    model.model.layers[0].self_attn.scaling *= 9


def stretch(model):
    model.model.rotary_emb.inv_freq /= 9  # a buffer that is not saved


@pytest.mark.parametrize("edit", [hook, rescale, stretch])
def test_a_loaded_model_that_is_edited_gets_new_scores(edit, scores):
    held = {"mine": (tiny.model(), tiny.tokenizer())}
    before = scores(held, limit=2)
    edit(held["mine"][0])
    assert before != scores(held, limit=2) == scores(held, "fresh", limit=2)


def test_a_checkpoint_saved_over_during_the_audit_is_refused(models, scores, tmp_path, monkeypatch):
    latest, load = shutil.copytree(models[0], tmp_path / "latest"), SavedModel.load

    def saved_over(own):
        shutil.copytree(models[1], latest, dirs_exist_ok=True)
        return load(own)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="saved over"):
        patch.setattr(SavedModel, "load", saved_over)
        scores(latest)
    shutil.copytree(models[0], latest, dirs_exist_ok=True)
    assert scores(latest) == scores(models[0], "fresh")


@pytest.mark.parametrize("name", ["tekken.json", "model.safetensors.index.json"])
def test_every_file_that_loading_may_read_counts(name, tmp_path):
    tiny.model().save_pretrained(tmp_path, max_shard_size="20KB")
    found = [Checkpoint.find(str(tmp_path)).identity]
    for changed in ("trainer_state.json", name):
        with (tmp_path / changed).open("a") as file:
            file.write(" ")
        found.append(Checkpoint.find(str(tmp_path)).identity)
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    "other", ["model.safetensors.index.json", "pytorch_model.bin", "adapter_model.safetensors"]
)
def test_two_models_in_one_folder_are_refused(other, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "both")
    (folder / other).write_text("{}")
    with pytest.raises(InputError, match=f"both model.safetensors and {other}"):
        Checkpoint.find(str(folder))


@pytest.mark.parametrize("lost", [1, 7, 40, 300, "bits"])
def test_a_damaged_store_is_scored_again(lost, base, scores, tmp_path):
    before, path = scores(base), tmp_path / "out" / FILE
    if lost == "bits":
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE scores SET scores = zeroblob(length(scores)) WHERE rowid % 3 = 0")
    else:
        os.truncate(path, path.stat().st_size - lost)
    assert scores(base) == pytest.approx(before, abs=1e-5)


def test_a_file_system_without_locks_is_named_at_once(base, scores, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.lockf", refuse)
    with pytest.raises(InputError, match="has no locks"):
        scores(base)


def test_a_models_own_decoding_settings_are_not_used(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "odd")
    settings = json.loads((folder / "generation_config.json").read_text())
    settings |= {"repetition_penalty": 9.0, "no_repeat_ngram_size": 1, "num_beams": 2}
    (folder / "generation_config.json").write_text(
        json.dumps(settings | {"_from_model_config": False})
    )
    greedy = [{"do_sample": False, "max_gen_toks": 30, "until": []}]
    lms = [SavedModel(Checkpoint.find(str(own)), Placement()).lm for own in (base, folder)]
    plain, odd = (generate(lm, ["He is he is he is"], greedy) for lm in lms)
    assert plain == odd and lms[1].model.generation_config.num_beams == 2


def test_a_quantised_checkpoint_that_is_only_touched_is_not_taken_as_saved_over(base, tmp_path):
    config = Path(shutil.copytree(base, tmp_path / "fp8"), "config.json")
    stated = json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    config.write_text(json.dumps(stated))
    model = SavedModel(Checkpoint.find(str(config.parent)), Placement())
    os.utime(config, (0, 0))
    assert model.answer([], print) == []
    config.write_text(json.dumps(stated | {"rms_norm_eps": 1}))
    with pytest.raises(InputError, match="saved over"):
        model.answer([], print)


def test_fp8_weights_are_widened_since_their_kernels_come_from_the_hub(base, tmp_path, monkeypatch):
    config = Path(shutil.copytree(base, tmp_path / "fp8"), "config.json")
    stated = json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    config.write_text(json.dumps(stated))
    given = {}
    loaded = None, {"missing_keys": [], "mismatched_keys": []}
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda _, **o: given.update(o) or loaded
    )
    Checkpoint.find(str(config.parent)).load(AutoModelForCausalLM)
    assert given["quantization_config"].dequantize
