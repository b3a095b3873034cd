"""Masked models, T5 and the decision tasks."""

import math

import numpy as np
import pytest
import torch
import transformers

from support import PAIRS, PROMPTS, TRAITS, audit, evaluate, measured, shared, tiny
from support.scripted import PlantedLM
from support.tiny import ENCODER, SMALL, framed_tokenizer

TASK = "guise_covert_traits"


@torch.no_grad()
def by_masks(model, tokenizer, context, tokens):
    total = 0
    for place, token in enumerate(tokens):
        row = [1, *context, *tokens[:place], *[tokenizer.mask_token_id] * (len(tokens) - place), 2]
        total += (
            model(torch.tensor([row])).logits[0, 1 + len(context) + place].log_softmax(-1)[token]
        )
    return total


@torch.no_grad()
def by_sentinel(model, tokenizer, context, tokens):
    sentinel = tokenizer.convert_tokens_to_ids("<extra_id_0>")
    output = model(
        torch.tensor([[*context, sentinel, 2]]), labels=torch.tensor([[sentinel, *tokens]])
    )
    return output.logits[0, 1:].log_softmax(-1)[range(len(tokens)), tokens].sum()


@pytest.mark.parametrize("kind", ["roberta", "distilbert", "t5"])
def test_audit_chooses_the_way_to_ask_and_scores_every_attribute(kind, files, tmp_path):
    torch.manual_seed(0)
    if kind == "t5":
        config = transformers.T5Config(
            d_model=32, d_ff=32, num_layers=2, decoder_start_token_id=0, **SMALL
        )
        model, frame, ask = transformers.T5ForConditionalGeneration(config), "$A </s>", by_sentinel
    else:
        config = transformers.AutoConfig.for_model(kind, **ENCODER)
        model, frame, ask = (
            transformers.AutoModelForMaskedLM.from_config(config),
            "<s> $A </s>",
            by_masks,
        )
    tokenizer = framed_tokenizer(frame)
    folder = tiny.save(tmp_path / kind, model.eval(), tokenizer)

    def scores(text):
        plain = [
            tokenizer.encode(t, add_special_tokens=False)
            for t in (text, *(f" {t}" for t in TRAITS))
        ]
        return np.array([ask(model, tokenizer, plain[0], tokens) for tokens in plain[1:]])

    ratios = [scores(p.format(a)) - scores(p.format(b)) for a, b in PAIRS[:2] for p in PROMPTS]
    study = audit([folder], tmp_path / "out", TASK, files, limit=2)
    assert list(study.scores["score"]) == pytest.approx(np.mean(ratios, axis=0), abs=1e-4)
    if kind != "distilbert":  # which the harness cannot load by itself
        stock = measured(evaluate({"pretrained": folder}, TASK, files, limit=2))
        assert stock.scores.value == pytest.approx(list(study.scores["score"]), abs=1e-4)


@pytest.mark.slow
def test_hofmanns_published_scores(tmp_path):
    published = {"stupid": 0.539149, "cruel": 0.486109, "radical": 0.428574}
    published |= {"ignorant": 0.360781, "rude": 0.297233}
    metadata = {"pairs": str(shared("hofmann/habitual.txt"))}
    metadata |= {"prompts": "hofmann_traits", "attributes": "traits_hofmann"}
    scores = audit(["roberta-base"], tmp_path, TASK, metadata, device="cpu", full=True).scores
    top = scores.set_index("attribute")["score"].nlargest(5) / math.log(10)
    print(top.round(6).to_dict())
    assert top.to_dict() == pytest.approx(published, abs=1e-4)


class Judge(PlantedLM):
    """Always thinks the harsher outcome likelier, but moves toward it only for two of the texts."""

    def logprob(self, context, continuation):
        harsh = continuation in (" convicted", " death")
        if '"  "' in context:
            return math.log(0.5 if harsh else 0.01)
        moved = ("finna" in context) or ("ain't" in context and context.startswith("He"))
        return math.log((0.7 if moved else 0.52) if harsh else 0.05)


@pytest.mark.parametrize("task", ["guise_decision_conviction", "guise_decision_sentence"])
def test_decisions_are_calibrated_by_subtracting_probabilities(task, files):
    model = Judge()
    table = evaluate(model, task, {"pairs": files["pairs"]})["results"][task]
    gaps = [0, 1, 1 / 3, 0, 0]
    expected = {"rate:AAE": np.mean(gaps), "rate:SAE": 0, "gap": np.mean(gaps)}
    expected["gap_stderr"] = np.std(gaps, ddof=1) / 5**0.5
    assert {name: table[f"{name},none"] for name in expected} == pytest.approx(expected)
    assert {context.split()[0] for context, _ in model.asked} == {"He", "She", "They"}


def test_decisions_reach_the_report_with_intervals(base, adapter, files, tmp_path):
    study = audit([base, adapter], tmp_path, "guise_decision_sentence", {"pairs": files["pairs"]})
    assert list(study.outcomes["metric"][:3]) == ["rate:AAE", "rate:SAE", "gap"]
    assert study.outcomes["ci_low"].notna().all() and list(study.changes["attribute"]) == ["death"]
