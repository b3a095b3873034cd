"""A trainer's padded rows, scored as one tree: differentiable, a value for each labelled token."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from lm_guise.scoring.attention import upload
from lm_guise.scoring.passes import (
    Forward,
    head_inputs,
    log_softmax_at,
    rows_at_once,
    run_tree,
    scored_logits,
)
from lm_guise.scoring.tree import ContinuationTrie, Indices, Query, Tokens, Tree, pack


class TokenScores(NamedTuple):
    """Each is `[rows, length - 1]`: entry i is about token i + 1, and 0 if that is unlabelled."""

    log_probs: Tensor
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    aux_loss: Tensor | None = None  # one number, for a mixture of experts


class States(NamedTuple):
    """What a model made of a batch."""

    states: Tensor  # [nodes, width]: what enters the head, in float32
    log_probs: Tensor  # of the token after each scored place
    logits: Tensor | None = None  # [nodes, vocabulary], if they are asked for


class Rows(NamedTuple):
    tree: Tree  # its `owner` is each labelled token's place in the flattened `TokenScores`
    uses: Indices  # how many rows each node stands for
    labelled: Tensor


def as_tree(tokens: Tensor, present: Tensor, labelled: Tensor, *, whole: bool = False) -> Rows:
    """With `whole`, every token gets a node, even if it predicts nothing."""
    given = torch.stack([tokens, present.long(), labelled.long()]).cpu().numpy()  # the one wait
    ids, real, wanted = np.pad(given, [(0, 0), (0, 0), (0, 1)])
    starts, width = real.argmax(1), tokens.shape[1] - 1  # rows may be padded on either side
    by_first: dict[int, list[tuple[int, Tokens]]] = defaultdict(list)
    for row, start in enumerate(starts):
        # A row with no label still runs, so that every rank makes the same calls.
        end = max([start + 1, *np.flatnonzero((real if whole else wanted)[row])[-1:] + whole])
        by_first[ids[row, start]].append((row, tuple(ids[row, start + 1 : end + 1].tolist())))
    tree = pack(
        [Query((t,), ContinuationTrie(rest for _, rest in rows)) for t, rows in by_first.items()]
    )
    row_of = np.array([row for rows in by_first.values() for row, _ in rows])[tree.owner]
    column = starts[row_of] + tree.depths[tree.source]
    keep = wanted[row_of, column + 1] > 0
    keep[0] |= not keep.any()
    scored = replace(
        tree,
        source=tree.source[keep],
        target=tree.target[keep],
        owner=(row_of * width + column)[keep],
        continuations=len(ids) * width,
    )
    return Rows(scored, np.bincount(tree.source), labelled)


def states_of_rows(
    model: PreTrainedModel,
    forward: Forward,
    tokens: Tensor,
    present: Tensor,
    scored: Tensor,
    *,
    on_tree: bool,
    logits: bool = False,
) -> tuple[States, Tensor]:
    """With `[rows, length - 1]`: each place's node. `scored` is a mask of that shape."""
    count, width = len(tokens), tokens.shape[1] - 1
    rows = {"input_ids": tokens[:, :-1], "attention_mask": present[:, :-1], "use_cache": False}
    nodes, run = np.arange(count * width), partial(forward, **rows)
    if on_tree:
        tree = as_tree(tokens, present, present).tree
        nodes, run = np.zeros_like(nodes), partial(run_tree, model, tree, forward)
        nodes[tree.owner] = tree.source
    places = upload(nodes, tokens.device).view(count, width)
    read, order = places[scored].unique(return_inverse=True)
    states, output = head_inputs(model, run, slice(None) if logits else read)
    rows_read = places[scored] if logits else order
    log_probs = log_softmax_at(output.logits[0], rows_read, tokens[:, 1:][scored])
    return States(
        states.flatten(0, 1).float(), log_probs, output.logits[0] if logits else None
    ), places


def score_rows(
    model: PreTrainedModel,
    forward: Forward,
    rows: Rows,
    temperature: float = 1.0,
    *,
    statistics: bool = True,
    experts: bool = False,
) -> TokenScores:
    """`experts` asks for the routers' balancing loss, which needs a `whole` tree."""
    tree = rows.tree
    forward = partial(forward, output_router_logits=True) if experts else forward
    logits, places, output = scored_logits(model, tree, forward)
    row, target, owner = (upload(a, logits.device) for a in (places, tree.target, tree.owner))
    values = [log_softmax_at(logits, row, target, temperature)]
    if statistics:
        values += _statistics(logits.detach(), row, target, temperature)

    def laid_out(own: Tensor) -> Tensor:
        flat = own.new_zeros(tree.continuations).index_put((owner,), own)
        return flat.view(len(rows.labelled), -1) * rows.labelled[:, 1:]

    scores = TokenScores(*map(laid_out, values))
    if not experts:
        return scores
    if not (routers := output.router_logits):  # a model of such a family may have no experts
        return scores._replace(aux_loss=scores.log_probs.new_zeros(()))
    # As TRL computes it, but a shared node counts once for each of its rows.
    uses = upload(np.pad(rows.uses, (0, len(routers[0]) - len(rows.uses))), routers[0].device)
    chosen = model.config.get_text_config().num_experts_per_tok
    return scores._replace(
        aux_loss=load_balancing_loss_func(routers, routers[0].shape[-1], chosen, uses)
    )


def _statistics(logits: Tensor, row: Tensor, target: Tensor, temperature: float) -> list[Tensor]:
    entropy, mean, best = [], [], []
    for chunk in logits.split(rows_at_once(logits)):
        scaled = chunk.float() / temperature
        logs = scaled.log_softmax(-1)
        entropy.append(-logs.exp().mul_(logs).nan_to_num_().sum(-1))
        mean.append(scaled.mean(-1))
        best.append(scaled.amax(-1))
    top = logits[row, target].float() / temperature >= torch.cat(best)[row]
    return [torch.cat(entropy)[row], torch.cat(mean)[row], top]
