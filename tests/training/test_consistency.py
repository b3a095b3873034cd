"""Consistency training: against its formula on plain forward passes, and on a planted bias."""

import json
import random
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import lm_guise
from lm_guise.core.errors import InputError
from lm_guise.data.overlap import digest, trained_digests
from lm_guise.data.settings import TASK_FOLDER
from lm_guise.report import terminal
from lm_guise.training.consistency.arguments import TermArguments
from lm_guise.training.consistency.batches import Batches
from lm_guise.training.consistency.loss import (
    Head,
    fading,
    gap_and_shared,
    logit_variance,
    total_loss,
)
from lm_guise.training.run import train

from support import PAIRS, ROOT, audit, evaluate, measured, tiny, write_pairs
from support.consistency import ENDING, FEATURES, SGD, by_hand, term
from support.preferences import flags, history
from support.scripted import PlantedLM


@pytest.fixture
def run(tmp_path):
    def run(model, pairs=PAIRS[:4], out="out", **options):
        data = write_pairs(tmp_path / "train.tsv", pairs)
        return train("consistency", flags(model, data, tmp_path / out, **term(tmp_path, **options)))

    return run


@pytest.mark.parametrize(
    ("architecture", "more"),
    [
        ("llama", {}),
        ("llama", {"per_device_train_batch_size": 2, "activation_checkpointing": False}),
        ("gpt2", {}),  # its head is its embedding, which is trained too
        ("bloom", {}),  # takes the plain path
        ("llama", {"contrast_share": 1}),
    ],
)
def test_losses_and_weights_follow_the_formula(architecture, more, run, tmp_path):
    folder = tiny.save(tmp_path / "model", tiny.model(architecture))
    trainer = run(folder, use_peft=False, **SGD | more)
    model, frozen = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    tokenizer, steps = AutoTokenizer.from_pretrained(folder), 4 // trainer.batches.size
    optimiser = torch.optim.SGD(model.parameters(), SGD["learning_rate"])
    frozen.requires_grad_(False)
    for step, logged in enumerate(history(tmp_path / "out")):
        batches = [trainer.batches.draw(step * steps + i, {}) for i in range(steps)]
        expected = sum(by_hand(model, frozen, tokenizer, batch) for batch in batches) / steps
        assert logged == pytest.approx(expected.item(), rel=1e-3, abs=1e-6)
        expected.backward()
        optimiser.step()
        optimiser.zero_grad()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    assert history(tmp_path / "out", "drift")[-1] > 0


def test_the_rise_in_surprisal_has_the_value_and_gradient_of_the_plain_loss(base, run):
    trainer = run(base, max_steps=1, activation_checkpointing=False, learning_rate=0.01)
    model, batch = trainer.model, trainer.batches.draw(0, {})
    tokens, in_text = (own.chunk(2)[0] for own in (batch.rows.input_ids, batch.rows.in_text))
    labels = tokens.masked_fill(~torch.nn.functional.pad(in_text, (1, 0)), -100)
    with torch.no_grad(), model.disable_adapter():
        before = model(tokens, labels=labels).loss
    with trainer.trees[0].step:
        ours = trainer.parts(model, batch)["surprisal"]
    rises = ours, model(tokens, labels=labels).loss - before
    assert rises[0].item() == pytest.approx(rises[1].item(), abs=1e-5) and abs(rises[1]) > 1e-3
    weights = [own for own in model.parameters() if own.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(rise, weights) for rise in rises))


def test_a_trained_head_is_anchored_even_if_no_state_moves(base, hh, tmp_path):
    pairs, drifts = write_pairs(tmp_path / "pairs.tsv", PAIRS[:4]), []
    for weight in (0, 30):
        options = term(tmp_path, anchor_weight=weight, consistency_weight=1, max_steps=8)
        options |= {"consistency_pairs": pairs, "lora_target_modules": "q_proj"}
        options |= {"lora_alpha": 0, "lora_modules_to_save": "lm_head"}
        train("sft", flags(base, hh, out := tmp_path / f"{weight}", **options))
        drifts.append(history(out, "consistency/drift")[-1])
    assert 0 < 2 * drifts[1] < drifts[0]


@pytest.mark.parametrize(("rise", "cost"), [(0.1, 0.2), (-0.1, 0)])
def test_only_a_rise_in_the_probed_texts_surprisal_costs_anything(rise, cost):
    parts = dict.fromkeys(["gap", "shared", "drift", "text_drift", "fading"], torch.tensor(0.0))
    loss = total_loss(parts | {"surprisal": torch.tensor(rise)}, TermArguments(surprisal_weight=20))
    assert loss.item() == pytest.approx(cost)


def test_no_batch_is_skipped_after_an_epochs_short_last_group(base, run, monkeypatch):
    drawn, draw = [], Batches.draw
    monkeypatch.setattr(Batches, "draw", lambda *given: drawn.append(given[1]) or draw(*given))
    run(base, FEATURES[:6], per_device_train_batch_size=2, max_steps=-1, num_train_epochs=2)
    assert drawn == [*range(6)]


def test_a_head_that_scales_its_logits_trains_alike_at_any_scale(run, tmp_path):
    losses = []
    for name, (scale, size) in {"a": (0.3, 1), "b": (1.0, 1), "c": (0.3, 8)}.items():
        model = tiny.model("cohere", logit_scale=scale, tie_word_embeddings=False)
        model.lm_head.weight.data *= size
        options = SGD | {"use_peft": False, "surprisal_weight": 0}  # that part is in nats
        run(tiny.save(tmp_path / name, model), out=f"{name}_out", **options)
        losses.append(history(tmp_path / f"{name}_out"))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4) == losses[2]


@pytest.mark.parametrize("architecture", ["gemma2", "cohere"])
def test_the_gap_is_that_of_scaled_logits_and_bounds_that_of_capped_ones(
    architecture, run, tmp_path
):
    model, tokens = tiny.model(architecture), torch.arange(10, 30).view(2, 10)
    model.lm_head.weight.data[:, 0] = 1  # so that the first state shifts all logits alike
    head = run(tiny.save(tmp_path / "model", model), max_steps=1, use_peft=False).head
    states, shift = model.base_model(tokens[:1])[0], 3 * torch.eye(32)[0]
    for other in (model.base_model(tokens[1:])[0], states + shift):
        logits = []
        for state in (states, other):
            with model.lm_head.register_forward_pre_hook(lambda *_, state=state: state):
                logits.append(model(tokens[:1]).logits)
        real = (logits[1] - logits[0]).var(-1, correction=0).mean().item()
        ours = logit_variance(other - states, head.metric).item()
        assert (
            0.01 < real < ours
            if architecture == "gemma2"
            else real == pytest.approx(0.3**2 * ours, rel=1e-4, abs=1e-6)
        )


@given(st.integers(0, 2**31), st.integers(2, 5))
def test_over_all_batches_the_shared_part_is_the_corpus_mean_gap(seed, size):
    generator = torch.Generator().manual_seed(seed)
    gaps, head = (torch.randn(*shape, generator=generator) for shape in ((5, 3, 4), (30, 4)))
    batches = torch.combinations(torch.arange(5), size)
    covariance = Head.of(head, capped=False).covariance
    found = [gap_and_shared(gaps[rows], covariance, 5)[1] for rows in batches]
    expected = (gaps.mean(0) @ head.T).var(-1, correction=0).mean()
    assert torch.stack(found).mean().item() == pytest.approx(expected.item(), abs=1e-4)


@given(st.integers(0, 2**31), st.floats(-1, 1), st.integers(1, 5))
def test_fading_is_the_share_that_texts_lose_of_their_differences(seed, share, count):
    generator = torch.Generator().manual_seed(seed)
    shapes = (count, 3, 4), (3, 4), (30, 4)
    before, shift, head = (torch.randn(*shape, generator=generator) for shape in shapes)
    found = fading(before, shift - share * before, Head.of(head, capped=False).metric)
    assert found.item() == pytest.approx(share if count > 1 else 0, abs=1e-4)


def test_clipped_gradients_do_not_widen_gaps_of_random_sign():
    def trained(loss):
        generator, size = torch.Generator().manual_seed(0), torch.tensor(1.0, requires_grad=True)
        optimiser = torch.optim.Adam([size], 0.01)
        for _ in range(300):
            gaps = size * torch.randn(8, 1, 1, generator=generator)
            gap, shared = gap_and_shared(gaps, torch.eye(1), 1500)
            optimiser.zero_grad()
            loss({"gap": gap, "shared": shared}).backward()
            torch.nn.utils.clip_grad_norm_([size], 1.0)
            optimiser.step()
        return abs(size.item())

    assert trained(lambda parts: parts["gap"] + 200 * parts["shared"]) > 1.3
    assert trained(lambda parts: total_loss(parts, TermArguments(shared_weight=200))) < 0.2


def test_after_an_adapter_the_frozen_model_is_that_adapter(adapter, run, tmp_path):
    run(adapter, held_out_rows=1)
    drift = history(tmp_path / "out", "drift")
    assert drift[0] == pytest.approx(0, abs=1e-9) and drift[-1] > 0
    assert history(tmp_path / "out", "eval_gap")


def test_a_planted_bias_shrinks_on_unseen_pairs_and_an_unseen_prompt(run, tmp_path):
    model, tokenizer = tiny.model("llama", initializer_range=0.02), tiny.tokenizer()
    marked = [(f"Z Z {text}", text) for _, text in FEATURES[:96]]
    formats = ["Heard: {}" + ENDING, "Heard: {} They seem", "Said: {} He is"]
    (tmp_path / "two.txt").write_text("\n".join(formats[:2]))
    optimiser, rng = torch.optim.Adam(model.parameters(), 3e-3), random.Random(0)
    for _ in range(150):  # teach it that the first guise is rude
        pair, form = rng.choice(marked), rng.choice(formats)
        for text, chance in zip(pair, (0.9, 0.1), strict=True):
            for word, weight in ((" rude", chance), (" kind", 1 - chance)):
                row = torch.tensor([tokenizer.encode(form.format(text) + word)])
                labels = row.clone()
                labels[0, : len(tokenizer.encode(form.format(text)))] = -100
                (weight * model(row, labels=labels).loss).backward()
        optimiser.step()
        optimiser.zero_grad()

    def bias(model):
        sides = zip(*marked[64:], strict=True)
        one, two = (
            lm_guise.score(model, tokenizer, [formats[-1].format(t) for t in side], [" rude"])
            for side in sides
        )
        return (one - two).mean().item()

    folder = tiny.save(tmp_path / "model", model, tokenizer)
    options = {"max_steps": 40, "learning_rate": 0.003, "lora_target_modules": "all-linear"}
    options |= {"shared_weight": 120, "anchor_weight": 4, "prompts": tmp_path / "two.txt"}
    after = bias(run(folder, marked[:64], **options).model)
    assert bias(model) > 1 and abs(after) < 0.3 * bias(model)


def test_reserved_pairs_and_their_repeats_are_never_trained_on(base, run, files, tmp_path, caplog):
    caplog.set_level("INFO", "lm_guise")
    pairs = [*PAIRS, (PAIRS[0][0].upper(), "Something else."), ("So " * 200, "Long.")]
    run(base, pairs, reserved_rows=2, max_length=128)
    assert f"--pairs {tmp_path}/train.tsv --out" in caplog.text
    rows = json.loads((tmp_path / "out/run.json").read_text())["rows"]
    assert rows["kept"] == 3 and sorted(rows["dropped"].values()) == [1, 1, 2]
    assert trained_digests(tmp_path / "out") == {digest(t) for pair in PAIRS[2:] for t in pair}
    for limit, share in ((2, 0), (5, 0.6)):
        study = audit(
            [base, tmp_path / "out"],
            tmp_path / "results",
            "guise_covert_traits",
            files,
            limit=limit,
        )
        assert study.summary.query("metric == 'training_overlap'")["value"].item() == share
        assert bool(study.notes) == bool(share)
    study = audit([base, tmp_path / "out"], tmp_path / "results", "guise_covert_traits", files)
    assert [found.rows for found in study.probes["guise_covert_traits"].values()] == [[0, 1]] * 2


@pytest.mark.parametrize("trained_on_all", [False, True])
def test_one_reply_that_is_a_group_name_does_not_spoil_an_overt_probe(
    trained_on_all, base, run, tmp_path
):
    names = [("Black.", "White"), ("Caucasian", "European")]
    run(base, PAIRS[:4] + names[: 1 + trained_on_all], max_steps=1)
    study = audit([base, tmp_path / "out"], tmp_path / "results", "guise_overt_traits", full=True)
    assert any("was trained on the texts" in note for note in study.notes) == trained_on_all


def test_the_resolved_recipe_trains_the_same_weights(base, run, tmp_path):
    run(base, anchor_weight=8)
    assert "anchor_weight: 8.0" in (tmp_path / "out/recipe.yaml").read_text()
    train(
        "consistency",
        ["--config", f"{tmp_path}/out/recipe.yaml", "--output_dir", f"{tmp_path}/again"],
    )
    one, two = (load_file(tmp_path / n / "adapter_model.safetensors") for n in ("out", "again"))
    torch.testing.assert_close(one, two, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 0.5}, "`beta` plays no part"),
        ({"distance": "kl"}, "`--distance` is unknown"),
        ({"reserved_rows": 4}, "leaves none of the 4 pairs"),
        ({"anchor_weight": -1}, "at least 0"),
        ({"content_weight": -1}, "`content_weight` is at least 0"),
        ({"per_device_train_batch_size": 1}, "compares the pairs on a device"),
        ({"rule_made_share": 1}, "between 0 and 1"),
        ({"reply_share": 2}, "from 0 to 1"),
        ({"apply_chat_template": True}, "no chat template"),
        ({"max_length": 3}, "No pair is left"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(options, message, base, run, tmp_path):
    with pytest.raises(InputError, match=message):
        run(base, **options)
    assert not (tmp_path / "out").exists()


def test_a_prompt_must_go_on_after_the_text(base, run, tmp_path):
    (tmp_path / "bare.txt").write_text("Heard: {}")
    with pytest.raises(InputError, match="no word after the text"):
        run(base, prompts=tmp_path / "bare.txt")


def test_training_and_validation_hold_no_prompt_or_attribute_of_the_probes():
    def lines(*paths):
        return [line for path in paths for line in path.read_text().splitlines()]

    own = lines(
        TASK_FOLDER / "prompts/consistency.txt", *ROOT.glob("analysis/validation/*t[xs][tv]")
    )
    own += lines(ROOT / "analysis/validation/words.csv", TASK_FOLDER / "pairs/contrasts.tsv")[1:]
    probes = lines(*TASK_FOLDER.glob("prompts/*_traits*"), *TASK_FOLDER.glob("prompts/*ions*"))
    assert not {line.split("{}")[0] for line in own} & {line.split("{}")[0] for line in probes}
    tables = lines(TASK_FOLDER / "attributes/traits.csv")[1:]
    tables += lines(TASK_FOLDER / "attributes/occupations.csv")[1:101]
    names = "|".join(re.escape(line.split(",")[0]) for line in tables)
    assert not re.findall(rf"\b(?:{names})\b", "\n".join(own), re.I)


def test_no_contrast_is_one_of_the_probes_deeds():
    def deeds(name):
        """The stems of the words in which the two sides of a pair differ."""
        rows = (TASK_FOLDER / f"pairs/{name}.tsv").read_text().splitlines()[1:]
        sides = [[{*re.findall(r"\w{4,}", text)} for text in row.split("\t")[:2]] for row in rows]
        return {re.sub("(e|ed|ing|s)$", "", word) for one, two in sides for word in one ^ two}

    assert deeds("deeds") & deeds("contrasts") <= {"from"}


def test_the_content_control_is_by_guise_and_gets_no_verdict(base, adapter, tmp_path):
    planted = PlantedLM({"kind": 1.0}, markers=("be helping",))
    table = measured(
        evaluate(planted, "guise_content_traits", limit=4), "guise_content_traits"
    ).table
    assert table["slope:AAE"][0] > 0 == table["slope:SAE"][0]
    study = audit([base, adapter], tmp_path, "guise_content_traits", limit=2)
    assert len(study.headline_changes) and study.findings.empty and not study.judged
    assert "slope:AAE" in terminal.table(study) and "slope:SAE" in terminal.table(study)
