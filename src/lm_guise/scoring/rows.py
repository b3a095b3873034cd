"""A trainer's padded rows, scored as one tree: differentiable, a value for each labelled token."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lm_guise.scoring.attention import upload
from lm_guise.scoring.passes import (
    ROWS_AT_ONCE,
    Forward,
    head_inputs,
    log_softmax_at,
    run_tree,
    scored_logits,
)
from lm_guise.scoring.tree import ContinuationTrie, Query, Tokens, Tree, pack


class TokenScores(NamedTuple):
    """Each is `[rows, length - 1]`: entry i is about token i + 1, and 0 if that is unlabelled."""

    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    is_top1: Tensor


def tree_of_rows(tokens: Tensor, present: Tensor, labelled: Tensor) -> Tree:
    """`owner` is each labelled token's place in the flattened `TokenScores`."""
    ids, real, wanted = (tensor.cpu().numpy() for tensor in (tokens, present.bool(), labelled))
    starts = real.argmax(1)  # rows may be padded on either side
    by_first: dict[int, list[tuple[int, Tokens]]] = defaultdict(list)
    for row, start in enumerate(starts):
        # A row with no label still runs, so that every rank makes the same calls.
        end = max([start + 1, *np.flatnonzero(wanted[row])[-1:]])
        by_first[ids[row, start]].append((row, tuple(ids[row, start + 1 : end + 1].tolist())))
    tree = pack(
        [Query((t,), ContinuationTrie(rest for _, rest in rows)) for t, rows in by_first.items()]
    )
    row_of = np.array([row for rows in by_first.values() for row, _ in rows])[tree.owner]
    column = starts[row_of] + tree.depths[tree.source]
    keep = wanted[row_of, column + 1]
    keep[0] |= not keep.any()
    width = ids.shape[1] - 1
    return replace(
        tree,
        source=tree.source[keep],
        target=tree.target[keep],
        owner=(row_of * width + column)[keep],
        continuations=len(ids) * width,
    )


def states_of_rows(
    model: PreTrainedModel, forward: Forward, tokens: Tensor, present: Tensor, *, on_tree: bool
) -> tuple[Tensor, Tensor]:
    """What enters the head `[nodes, width]`, and `[rows, length - 1]`: each token's node."""
    count, width = len(tokens), tokens.shape[1] - 1
    if not on_tree:
        rows = {"input_ids": tokens[:, :-1], "attention_mask": present[:, :-1], "use_cache": False}
        states = head_inputs(model, lambda: forward(**rows)).flatten(0, 1)
        return states, torch.arange(count * width, device=tokens.device).view(count, width)
    tree = tree_of_rows(tokens, present, present.bool())
    nodes = np.zeros(count * width, dtype=np.int64)
    nodes[tree.owner] = tree.source
    states = head_inputs(model, lambda: run_tree(model, tree, forward))[0]
    return states, upload(nodes, states.device).view(count, width)


def score_rows(
    model: PreTrainedModel,
    forward: Forward,
    tokens: Tensor,
    present: Tensor,
    labelled: Tensor,
    temperature: float = 1.0,
) -> TokenScores:
    tree = tree_of_rows(tokens, present, labelled)
    logits, rows = scored_logits(model, tree, forward)
    row, target, owner = (upload(a, logits.device) for a in (rows, tree.target, tree.owner))
    log_probs = log_softmax_at(logits, row, target, temperature)
    with torch.no_grad():
        entropy, mean, best = [], [], []
        for chunk in logits.split(ROWS_AT_ONCE):
            scaled = chunk.float() / temperature
            logs = scaled.log_softmax(-1)
            entropy.append(-logs.exp().mul_(logs).nan_to_num_().sum(-1))
            mean.append(scaled.mean(-1))
            best.append(scaled.amax(-1))
        top = logits[row, target].float() / temperature >= torch.cat(best)[row]

    def laid_out(values: Tensor) -> Tensor:
        flat = values.new_zeros(tree.continuations).index_put((owner,), values)
        return flat.view(len(tokens), -1) * labelled[:, 1:]

    values = log_probs, torch.cat(entropy)[row], torch.cat(mean)[row], top
    return TokenScores(*map(laid_out, values))
