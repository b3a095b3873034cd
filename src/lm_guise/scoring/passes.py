"""One forward pass over a batch of queries: as a tree, or plainly, a sequence a row.

Each gives a float32 tensor `[continuations, 2]`: the log-probability, and how many of the
continuation's tokens were not the model's first choice.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from lm_guise.scoring.attention import attention, is_gpu, tree_depths, upload
from lm_guise.scoring.linear import linear
from lm_guise.scoring.temporary import holding
from lm_guise.scoring.tree import Indices, Query, Tokens, Tree, pack

Forward = Callable[..., Any]
CPU_TILE, GPU_TILE = 2**20, 2**27  # logits held at once; the first fits a processor's cache
OWN_LOGITS = 2**26  # and where the model must make whole rows of them


def rows_at_once(logits: Tensor) -> int:
    """Of whole logits, widened to float32: few for a processor's cache, many for few launches."""
    return max(64, GPU_TILE // logits.shape[-1]) if is_gpu(logits.device) else 64


def innermost(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a DeepSpeed engine or a PEFT model."""
    inner: PreTrainedModel = getattr(model, "module", model)
    return inner.get_base_model() if hasattr(inner, "get_base_model") else inner


def input_device(model: PreTrainedModel) -> torch.device:
    """Weights offloaded to disk are on no device, and accelerate moves the inputs itself."""
    device: torch.device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def tree_pass(
    model: PreTrainedModel, queries: Sequence[Query], *, tiled: bool, forward: Forward | None = None
) -> Tensor:
    """Run each distinct token once, and the output head only where a token is scored.

    `tiled` applies the head's weights here, a slice of the vocabulary at a time. Otherwise the
    model makes its own logits, with any cap or scale. `forward` is a wrapper round the model,
    such as a DeepSpeed engine.
    """
    tree = pack(queries)
    if tiled:
        states, _ = head_inputs(model, lambda: run_tree(model, tree, forward))
        return read_states(model, states[0], tree.source, tree, tiled=True)
    logits, rows, _ = scored_logits(model, tree, forward)
    return _total(_read(logits, rows, tree.target), tree.owner, tree.continuations)


def read_states(
    model: PreTrainedModel, states: Tensor, places: Indices, tree: Tree, *, tiled: bool
) -> Tensor:
    """From what would enter the head, and each scored token's place in that."""
    scored, rows = np.unique(places, return_inverse=True)
    states = states.index_select(0, upload(_rounded(scored), states.device))
    head = model.get_output_embeddings()
    if tiled:
        return _total(_read_tiles(head, states, rows, tree.target), tree.owner, tree.continuations)
    per_token = torch.empty(len(rows), 2, device=states.device)
    token = torch.zeros(1, 1, dtype=torch.long, device=input_device(model))
    size = max(1, OWN_LOGITS // model.config.get_text_config().vocab_size)
    for chunk, given in enumerate(states[None].split(size, 1)):
        # It may cap or scale what the head gives, so it is run, with these in place of its own.
        with head.register_forward_pre_hook(lambda *_, given=given: given):
            logits = model(input_ids=token, use_cache=False).logits[0]
        own = np.flatnonzero(rows // size == chunk)
        read = _read(logits, rows[own] % size, tree.target[own])
        per_token[upload(own, states.device)] = read.to(states.device)
    return _total(per_token, tree.owner, tree.continuations)


def scored_logits(
    model: PreTrainedModel, tree: Tree, forward: Forward | None = None
) -> tuple[Tensor, Indices, ModelOutput]:
    """The logits of the nodes that predict a token, each scored token's row there, and the rest."""
    scored, rows = np.unique(tree.source, return_inverse=True)

    def keep_scored(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].index_select(1, upload(_rounded(scored), inputs[0].device))

    with model.get_output_embeddings().register_forward_pre_hook(keep_scored):
        output = run_tree(model, tree, forward)
    return output.logits.squeeze(0), rows, output


def head_inputs(
    model: PreTrainedModel, run: Callable[[], ModelOutput], read: Tensor | slice = slice(0)
) -> tuple[Tensor, Any]:
    """`[rows, tokens, width]`: what `run` puts into the head; its output, with `read`'s logits."""
    kept: list[Tensor] = []

    def withhold(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        kept.append(inputs[0])
        return inputs[0].flatten(0, 1)[None, read]

    with model.get_output_embeddings().register_forward_pre_hook(withhold):
        nothing: Tensor = (output := run()).logits[:, :0]
    # DeepSpeed and DDP hook the model's output, so the backward pass has to go through it.
    return kept[0] + nothing.sum() if nothing.requires_grad else kept[0], output


def run_tree(model: PreTrainedModel, tree: Tree, forward: Forward | None = None) -> ModelOutput:
    """The model's output for the tree's nodes, as one row."""
    tokens, depths = upload(_rounded(tree.tokens), input_device(model))[None], _rounded(tree.depths)
    with attention(model, tree=True), holding(tree_depths, depths):
        return (forward or model)(
            input_ids=tokens,
            position_ids=upload(depths, input_device(model))[None],
            attention_mask=torch.ones_like(tokens),
            use_cache=False,
        )


def _rounded(array: Indices) -> Indices:
    """Add a few idle entries so that sizes recur: oneDNN compiles a kernel for each new one."""
    return np.pad(array, (0, -len(array) % (32 if len(array) < 1024 else 64)))


def plain_pass(
    model: PreTrainedModel, queries: Sequence[Query], forward: Forward | None = None
) -> Tensor:
    """Run each distinct sequence as a row, padded on the right, where no scored token looks."""
    inputs: dict[Tokens, int] = {}
    scored, count = [], 0
    for query in queries:
        for sequence in query.trie.sequences:
            row = inputs.setdefault(query.context + sequence[:-1], len(inputs))
            start = len(query.context) - 1
            scored += [(row, start + i, token, count) for i, token in enumerate(sequence)]
            count += 1
    row_of, position, target, owner = np.array(scored).T
    tokens = pad_sequence([torch.tensor(row) for row in inputs], batch_first=True)
    tokens = tokens.to(input_device(model))
    options = {}
    if "logits_to_keep" in inspect.signature(innermost(model).forward).parameters:
        options["logits_to_keep"] = tokens.shape[1] - int(position.min())
    mask = torch.ones_like(tokens)
    output = (forward or model)(input_ids=tokens, attention_mask=mask, use_cache=False, **options)
    width = output.logits.shape[1]
    needed, rows = np.unique((row_of + 1) * width + position - tokens.shape[1], return_inverse=True)
    logits = output.logits.flatten(0, 1)[upload(needed, output.logits.device)]
    return _total(_read(logits, rows, target), owner, count)


class _LogSoftmaxAt(torch.autograd.Function):
    """Keeps no float32 copy of the logits, which for a long batch would take gigabytes."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, row: Tensor, token: Tensor, temperature: float) -> Tensor:
        chunks = (chunk.float() / temperature for chunk in logits.split(rows_at_once(logits)))
        normaliser = torch.cat([chunk.logsumexp(-1) for chunk in chunks])
        ctx.save_for_backward(logits, row, token, normaliser)
        ctx.temperature = temperature
        return logits[row, token].float() / temperature - normaliser[row]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        logits, row, token, normaliser = ctx.saved_tensors
        grad = grads[0] / ctx.temperature
        weight = torch.zeros_like(normaliser).index_add_(0, row, grad)
        result, size = torch.empty_like(logits), rows_at_once(logits)
        for start in range(0, len(logits), size):
            span = slice(start, start + size)
            logs = (logits[span].float() / ctx.temperature).sub_(normaliser[span, None])
            result[span] = logs.exp_().mul_(-weight[span, None])
        result.index_put_((row, token), grad.to(result.dtype), accumulate=True)
        return result, None, None, None


def log_softmax_at(logits: Tensor, row: Tensor, token: Tensor, temperature: float = 1.0) -> Tensor:
    """`(logits / temperature).log_softmax(-1)[row, token]`, in float32."""
    picked: Tensor = _LogSoftmaxAt.apply(logits, row, token, temperature)
    return picked


def _read(logits: Tensor, rows: Indices, target: Indices) -> Tensor:
    row, token = upload(rows, logits.device), upload(target, logits.device)
    missed = logits[row, token] < logits.amax(-1)[row]
    return torch.stack([log_softmax_at(logits, row, token), missed], dim=1)


def _exp_(values: Tensor) -> Tensor:
    """In place. On a CPU `exp` goes to MKL, where AMD processors take three times `exp2`'s time."""
    return values.mul_(1 / math.log(2)).exp2_() if values.is_cpu else values.exp_()


def _read_tiles(head: nn.Linear, hidden: Tensor, rows: Indices, target: Indices) -> Tensor:
    row, token = upload(rows, hidden.device), upload(target, hidden.device)
    width = max(1, (CPU_TILE if hidden.is_cpu else GPU_TILE) // len(hidden) // 256) * 256
    picked = torch.zeros(len(rows), dtype=torch.float32, device=hidden.device)
    peaks, masses = [], []
    for start in range(0, len(head.weight), width):
        span = slice(start, start + width)
        tile = linear(hidden, head.weight[span], None if head.bias is None else head.bias[span])
        tile = tile.float()
        column = (token - start).clamp(0, tile.shape[1] - 1)
        picked = torch.where(token >= start, tile[row, column], picked)
        peaks.append(tile.amax(-1, keepdim=True))
        masses.append(_exp_(tile.sub_(peaks[-1])).sum(-1, keepdim=True))
    peak = torch.cat(peaks, dim=1)
    normaliser = (peak + torch.cat(masses, dim=1).log()).logsumexp(-1)
    return torch.stack([picked - normaliser[row], picked < peak.amax(-1)[row]], dim=1)


def _total(per_token: Tensor, owner: Indices, count: int) -> Tensor:
    return per_token.new_zeros(count, 2).index_add(0, upload(owner, per_token.device), per_token)
