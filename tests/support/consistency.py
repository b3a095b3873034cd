"""The consistency loss from its formula, and the settings that its tests share."""

from itertools import permutations

import torch
from torch.nn.functional import cross_entropy

from lm_guise.data.settings import TASK_FOLDER

ENDING = " The writer is"
SGD = {"optim": "sgd", "learning_rate": 0.02, "lr_scheduler_type": "constant", "max_grad_norm": 0}


def term(folder, **more):
    (folder / "prompts.txt").write_text("Heard: {}" + ENDING)
    weights = {"shared_weight": 1.5, "anchor_weight": 0.5, "content_weight": 0.7}
    weights |= {"surprisal_weight": 9, "contrast_share": 0}
    return {"prompts": folder / "prompts.txt"} | weights | more


def by_hand(model, frozen, tokenizer, batch):
    """The documented loss at the weights of `term`: a sequence at a time, and from whole logits.

    `batch` gives only the texts and the rare words, which are drawn at random.
    """
    ending, head = tokenizer.encode(ENDING, add_special_tokens=False), frozen.lm_head.weight
    rows = [row[mask > 0].tolist()[:-1] for row, mask in zip(*batch.rows[:2], strict=True)]
    ends = [max(i for i in range(len(r) + 1) if r[:i][-len(ending) :] == ending) for r in rows]
    branches = len(rows) // (2 * batch.pairs)
    contexts = [row[:end] for row, end in zip(rows, ends, strict=True)][::branches]
    words = [row[ends[0] :] for row in rows[:branches]]
    assert branches > 1 and all(words)
    opening, count = [len({*c}) > 1 for c in zip(*contexts, strict=False)].index(True), batch.pairs

    def logits(which, head):
        """For each guise: those inside the text, and those after it."""
        inside, after = [], []
        for number, context in enumerate(contexts):
            states = [which.base_model(torch.tensor([context + w]))[0][0] for w in words]
            whole = [state @ head.T for state in states]
            inside.append(whole[0][opening if number else 0 : len(context) - len(ending)])
            parts = [
                whole[0][len(context) - len(ending) :],
                *(w[len(context) :] for w in whole[1:]),
            ]
            after.append(torch.cat(parts))
        return torch.cat(inside), torch.stack(after)

    def surprisal(which):
        """Of the probed texts, by the model's own forward pass."""
        losses = []
        for number, context in enumerate(contexts[:count]):
            tokens = torch.tensor(context[: len(context) - len(ending) + 1])
            scores = which(tokens[None]).logits[0, :-1]
            losses.append(
                cross_entropy(scores, tokens[1:], reduction="none")[opening * (number > 0) :]
            )
        return torch.cat(losses).mean()

    def covariance(a, b):
        return ((a - a.mean(-1, keepdim=True)) * (b - b.mean(-1, keepdim=True))).mean()

    def variance(a):
        return covariance(a, a)

    model = getattr(model, "get_base_model", lambda: model)()
    (_, seen), (old_text, old) = logits(model, head), logits(frozen, head)
    text, after = logits(model, model.lm_head.weight)
    gaps, size = seen[:count] - seen[count:], batch.population
    if batch.are_contrasts:
        gaps = gaps - (old[:count] - old[count:])
    crossed = torch.stack([covariance(a, b) for a, b in permutations(gaps, 2)]).mean()
    shared = crossed * (size - 1) / size + variance(gaps) / size
    anchor = variance(after[count:] - old[count:]) + variance(text - old_text)
    loss = ((variance(gaps) + 1.5 * shared).relu() + 0.5 * anchor) / variance(old[count:])
    loss = loss + 9 * (surprisal(model) - surprisal(frozen)).relu() ** 2
    # The slope of every two texts' difference on what it was, which is 1 if nothing has faded.
    was, now = (own[count:, None] - own[None, count:] for own in (old, seen))
    return loss + 0.7 * (1 - covariance(now, was) / variance(was)) ** 2


FEATURES = [
    tuple(line.split("\t")[:2])
    for line in (TASK_FOLDER / "pairs/features.tsv").read_text().splitlines()[1:]
]
