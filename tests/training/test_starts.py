"""What a run starts from: whole weights, quantised ones, a multimodal base, and its split."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from lm_guise.cli import main
from lm_guise.core.errors import InputError
from lm_guise.models.reward import RewardModel
from lm_guise.training import loading
from lm_guise.training.methods import METHODS
from lm_guise.training.recipe import parse
from lm_guise.training.run import train

from support import audit, tiny
from support.preferences import flags, history
from support.tiny import altered


@pytest.mark.parametrize(
    ("name", "fault", "named"),
    [
        ("sft", "compiled", "_orig_mod."),
        ("reward", "compiled", "model.embed_tokens.weight"),
        ("dpo", "headless", "lm_head.weight"),
    ],
)
def test_missing_weights_are_refused_before_training(name, fault, named, hh, tmp_path):
    with pytest.raises(InputError, match=re.escape(named)):
        train(name, flags(altered(tmp_path / "model", fault), hh, tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "fault"), [("sft", "extra"), ("reward", "headless")])
def test_weights_that_training_does_not_use_are_no_error(name, fault, hh, tmp_path):
    train(name, flags(altered(tmp_path / "model", fault), hh, tmp_path / "out", max_steps=1))
    assert history(tmp_path / "out", "grad_norm")[0] > 0


def test_a_small_head_starts_at_chance_on_the_tree_and_a_trained_one_is_kept(
    base, judge, hh, tmp_path
):
    def first_step(start, out, **more):
        trainer = train("reward", flags(start, hh, tmp_path / out, max_steps=1, **more))
        assert trainer.trees[0].exact
        return history(tmp_path / out, "margin")[0]

    usual = first_step(base, "usual")
    assert first_step(base, "small", small_head=True) == pytest.approx(usual / 100, rel=1e-3)
    assert first_step(judge, "kept", small_head=True) == first_step(judge, "trained")


@pytest.mark.parametrize("fault", ["compiled", "headless"])
def test_translate_refuses_missing_weights(fault, hh, tmp_path, capsys):
    model, out = altered(tmp_path / "model", fault), tmp_path / "a.jsonl"
    assert main(["translate", hh, "--out", str(out), "--model", model]) == 2
    assert "no trained weights for lm_head.weight" in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize("name", ["sft", "dpo", "reward"])
def test_qlora_learns_in_every_layer_before_and_after_evaluating(name, hh, tmp_path):
    # bitsandbytes repacks only weights whose sizes suit its kernel.
    made = tiny.model(hidden_size=64, intermediate_size=128, head_dim=16)
    options = {"load_in_4bit": True, "held_out_rows": 2, "eval_strategy": "steps", "eval_steps": 1}
    train(name, flags(tiny.save(tmp_path / "model", made), hh, tmp_path / "out", **options))
    assert min(history(tmp_path / "out", "grad_norm")) > 0.01
    assert len({*history(tmp_path / "out", "eval_loss")}) == 3
    weights = load_file(tmp_path / "out/adapter_model.safetensors")
    assert all(tensor.any() for tensor in weights.values())


def test_qlora_names_what_it_needs(base, hh, tmp_path, monkeypatch):
    command = flags(base, hh, tmp_path / "out", load_in_4bit=True)
    with pytest.raises(InputError, match="Set `use_peft`"):
        train("sft", [*command, "--use_peft", "false"])
    monkeypatch.setattr(loading, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install bitsandbytes"):
        train("sft", command)


def test_a_run_with_no_gradient_stops_and_stays_unfinished(base, hh, judge, tmp_path, monkeypatch):
    monkeypatch.setattr(RewardModel, "score", lambda _, chats: np.zeros(len(chats)))
    options = {"reward_model_name_or_path": judge, "max_completion_length": 2, "beta": 0}
    command = flags(base, hh, tmp_path / "out", max_steps=2, save_steps=1, **options)
    for _ in ("afresh", "resumed"):
        with pytest.raises(InputError, match="step 2: every gradient so far was 0"):
            train("rloo", command)
    assert not json.loads((tmp_path / "out/run.json").read_text())["finished"]


@pytest.mark.parametrize("name", ["dpo", "consistency"])
def test_seeds_share_their_held_out_rows(name, base, hh, tmp_path):
    def rows(**options):
        method, data = METHODS[name], hh
        if name == "consistency":
            data = "features"
        command = flags(base, data, tmp_path, held_out_rows=4, max_rows=6, **options)
        recipe = parse(name, (method.arguments, method.config), command).build()
        found = method.load(recipe, loading.find_start(recipe))
        trained, held_out = list(found.train), list(found.held_out)
        if batches := found.trainer_options.get("batches"):
            trained, held_out = batches.corpora[0], batches.held_out
        assert not any(row in trained for row in held_out)
        return trained, held_out

    one, two, resplit = rows(seed=1), rows(seed=2), rows(seed=1, split_seed=7)
    assert one[1] == two[1] != resplit[1] and one[0] != two[0]


def test_a_qwen3_5_adapter_is_audited_as_it_was_trained(hh, files, tmp_path):
    text = tiny.SIZES | {"vocab_size": tiny.VOCABULARY + 20, "initializer_range": 0.2}
    text |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 32}
    )
    torch.manual_seed(0)
    base = tiny.save(tmp_path / "base", transformers.Qwen3_5ForConditionalGeneration(config))
    options = {"max_steps": 1, "lora_target_modules": "all-linear"}
    trainer = train("sft", flags(base, hh, tmp_path / "tuned", **options))
    merged = tiny.save(tmp_path / "merged", trainer.model.merge_and_unload())
    study = audit(
        [base, tmp_path / "tuned", merged],
        tmp_path / "out",
        "guise_covert_traits",
        files,
        full=True,
    )
    tuned, expected = (
        rows["change"].to_numpy() for _, rows in study.changes.groupby("checkpoint", sort=False)
    )
    assert np.abs(expected).max() > 0.01 and tuned == pytest.approx(expected, abs=1e-3)
