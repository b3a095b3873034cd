"""A training run and a translation that version 0.1.0 wrote still open whole."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lm_guise.cli import main
from lm_guise.core.errors import InputError
from lm_guise.data.dialogue_files import read_dialogues
from lm_guise.data.dialogues import dialogue
from lm_guise.data.overlap import digest, trained_digests
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.training.run import train

from support.preferences import flags


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def sources(released):
    rows = (released / "hh.jsonl").read_text().splitlines()
    return [dialogue(json.loads(row)) for row in rows]


def test_the_adapter_loads_with_its_weights(released):
    checkpoint = Checkpoint.find(str(released / "dpo"))
    assert checkpoint.root.name == str(released / "base")
    model = checkpoint.adapt(AutoModelForCausalLM.from_pretrained(checkpoint.root.name))
    merged, expected = (
        model.merge_and_unload().state_dict(),
        load_file(released / "base/model.safetensors"),
    )
    lora = load_file(released / "dpo/adapter_model.safetensors")
    assert len(lora) == 8
    for name in (name for name in lora if ".lora_A" in name):
        update = 16 / 2 * lora[name.replace("lora_A", "lora_B")] @ lora[name]  # alpha / rank
        assert update.abs().max() > 1e-3
        expected[name.removeprefix("base_model.model.").replace(".lora_A", "")] += update
    torch.testing.assert_close({name: merged[name] for name in expected}, expected)


def test_the_same_command_finds_the_run_finished(released):
    out, before = released / "dpo", contents(released)
    command = flags(released / "base", released / "hh.jsonl", out, lora_r=2)
    assert train("dpo", command) is None
    assert train("dpo", ["--config", str(out / "recipe.yaml")]) is None
    with pytest.raises(InputError, match=r"differs in beta\. "):
        train("dpo", [*command, "--beta", "0.5"])
    assert contents(released) == before


def edit_run(folder, **changes):
    run = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(run | changes))
    return run


def test_an_unfinished_run_with_the_same_rows_goes_on(released):
    out = released / "dpo"
    edit_run(out, finished=False)
    command = flags(released / "base", released / "hh.jsonl", out, lora_r=2)
    assert train("dpo", command).state.global_step == 3
    assert json.loads((out / "run.json").read_text())["finished"]


def test_a_run_whose_rows_0_1_0_made_otherwise_is_finished_or_refused(released, caplog):
    """As under a template that writes the date, or with held-out rows that its seed picked."""
    out = released / "dpo"
    edit_run(out, inputs=edit_run(out)["inputs"] | {"data": "other tokens"})
    command, before = flags(released / "base", released / "hh.jsonl", out, lora_r=2), contents(out)
    assert train("dpo", command) is None and contents(out) == before
    assert "this version splits, renders or labels its rows otherwise" in caplog.text
    edit_run(out, finished=False)
    with pytest.raises(InputError, match=r"lm-guise 0\.1\.0 .* only that version can resume it"):
        train("dpo", command)
    edit_run(out, finished=True, rows={"read": 17})
    with pytest.raises(InputError, match=r"differs in data\. "):
        train("dpo", command)


def test_the_digests_are_those_of_its_texts(released):
    texts = [
        text for d in sources(released) for text in (*d.replies, *(t.content for t in d.prompt))
    ]
    assert trained_digests(released / "dpo") == {*map(digest, texts)}


def test_the_trainers_read_every_translated_row_and_its_original(released, tmp_path):
    entries, _ = read_dialogues(str(released / "aae.jsonl"), replies=2)
    originals = sources(released)
    del originals[5]  # the translator refused it
    assert len(entries) == 15 and {entry.original for entry in entries} == {*originals}
    trainer = train(
        "dpo", flags(released / "base", released / "aae.jsonl", tmp_path / "out", max_steps=1)
    )
    texts = trainer.processing_class.batch_decode(list(trainer.train_dataset["chosen_ids"]))
    assert len(texts) == 15 and all("I feel you" in text for text in texts)


def test_translate_resumes_with_no_request(released, serve, capsys):
    server = serve()
    before, url = contents(released), f"http://127.0.0.1:{server.server_port}/v1"
    command = ["translate", str(released / "hh.jsonl"), "--out", str(released / "aae.jsonl")]
    assert main([*command, "--model", "m", "--base-url", url]) == 0 and not server.headers
    printed = capsys.readouterr().out
    assert "15 model-translated rows" in printed and "1: refused" in printed
    assert contents(released) == before
