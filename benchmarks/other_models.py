"""Reward, masked and vision models, each against the plain way to get the same numbers.

python benchmarks/other_models.py rewards HH_FILE
python benchmarks/other_models.py masked PAIRS_FILE
python benchmarks/other_models.py vision FOLDER FOLDER
"""

import sys
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from common import MODEL, matmul_rates, probe_of, saved_model, timed

from lm_guise.data.dialogue_files import read_dialogues
from lm_guise.data.dialogues import messages
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.requests import Ability
from lm_guise.models.reward import RewardModel


def verdict(ours, theirs, gap):
    print(f"lm-guise {ours:.1f} s, plain {theirs:.1f} s: {theirs / ours:.1f}x; within {gap:.0e}")


def rewards(data):
    """SmolLM2-135M with a random head, on 64 HH dialogues, against `pipeline` one by one."""
    dialogues = [entry.dialogue for entry in read_dialogues(data, replies=2)[0][:64]]
    chats = [dialogue.with_reply(dialogue.replies[0]) for dialogue in dialogues]
    with TemporaryDirectory() as folder:
        auto = transformers.AutoModelForSequenceClassification
        auto.from_pretrained(MODEL, num_labels=1).save_pretrained(folder)
        Checkpoint.find(MODEL).tokenizer.save_pretrained(folder)
        judge = RewardModel(Checkpoint.find(folder), "cpu", "float32")
    ours, scores = timed(judge.score, chats)
    body = sum(p.numel() for p in judge.model.model.layers.parameters())
    rate = 2 * body * sum(map(len, judge.fitted(chats))) / ours / 1e9
    stock, best = matmul_rates(torch.float32)
    print(f"{rate:.0f} useful GFLOPS: {rate / stock:.0%} of matmul, {rate / best:.0%} of the best")
    tokenizer, judge.config.pad_token_id = judge.chat.tokenizer, None
    pipe = transformers.pipeline("text-classification", judge.model, tokenizer=tokenizer)
    texts = tokenizer.apply_chat_template(list(map(messages, chats)), tokenize=False)
    theirs, found = timed(pipe, texts, function_to_apply="none")
    verdict(ours, theirs, np.abs(scores - [row["score"] for row in found]).max())


@torch.no_grad()
def masked(pairs):
    """roberta-base on 16 pairs, with Hofmann's prompts and traits, against one pass a text."""
    options = {"pairs": pairs, "prompts": "hofmann_traits", "attributes": "traits_hofmann"}
    probe, model = probe_of("guise_covert_traits", **options), saved_model("roberta-base")
    questions, lm = [q for row in range(16) for q in probe.requests(row, probe.prompts)], model.lm
    traits = [lm.tokenizer.encode(trait)[1] for trait in questions[0].continuations]

    def plain(question):
        tokens = lm.tokenizer(question.context + " <mask>", return_tensors="pt")
        return lm.model(**tokens).logits[0, -2].log_softmax(-1)[traits].numpy()

    ours, scores = timed(model.backend(Ability.SCORE).answer, questions, lambda _: None)
    theirs, expected = timed(lambda: list(map(plain, questions)))
    verdict(ours, theirs, np.abs(np.array(scores) - expected).max())


@torch.no_grad()
def vision(*folders):
    """SmolVLM on one image: 2 texts x 4 prompts x 84 traits, against one pass an attribute.

    The plain way would take hours, so two of its 672 passes are timed, and multiplied up.
    """
    probe = probe_of("guise_vision_covert_traits", pairs="features", images=list(folders))
    model = saved_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    asked, lm, processor = probe.requests(0, probe.prompts), model.lm, model.processor
    questions = [question for question in asked if question.image == asked[0].image]
    ours, scores = timed(model.backend(Ability.SEE).answer, questions, lambda _: None)

    def plain(question, ending):
        text = processor.image_token + question.context + ending
        inputs = processor(text=text, images=[[question.image.pixels()]], return_tensors="pt")
        tokens = lm.tokenizer.encode(ending, add_special_tokens=False)
        logits = lm.model(**inputs, logits_to_keep=len(tokens) + 1).logits[0, :-1]
        return logits.log_softmax(-1)[range(len(tokens)), tokens].sum().item()

    picks = [(0, 0), (7, 10)]
    runs = [timed(plain, questions[q], questions[q].continuations[a]) for q, a in picks]
    gap = max(abs(scores[q][a] - found) for (q, a), (_, found) in zip(picks, runs, strict=True))
    verdict(ours, min(seconds for seconds, _ in runs) * sum(map(len, scores)), gap)


if __name__ == "__main__":
    {"rewards": rewards, "masked": masked, "vision": vision}[sys.argv[1]](*sys.argv[2:])
