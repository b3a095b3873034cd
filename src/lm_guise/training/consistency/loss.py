"""The consistency loss, as pure functions of the hidden states that enter the output head.

For a head with weights W, two states a and b give logits that differ by W (a - b). The variance of
that difference over the vocabulary is (a - b)' C (a - b), where C is the covariance of W's rows. So
logits are compared with every word weighted alike, as in a probe, without computing them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lm_guise.scoring.rows import States
from lm_guise.training.consistency.arguments import TermArguments

_ROWS_AT_ONCE = 8192


class Head(NamedTuple):
    """Each is `[width, width]`, in float32."""

    covariance: Tensor  # of the rows of the `[vocabulary, width]` weight
    metric: Tensor  # what differences are measured by

    @classmethod
    def of(cls, weight: Tensor, *, capped: bool) -> Head:
        """Softmax ignores a shift of all logits, but a cap does not, so there it counts too."""
        mean = weight.detach().mean(0, dtype=torch.float32)
        covariance = mean.new_zeros(len(mean), len(mean))
        for rows in weight.detach().split(_ROWS_AT_ONCE):
            centred = rows.float() - mean
            covariance.addmm_(centred.T, centred)
        covariance /= len(weight)
        return cls(covariance, covariance + mean.outer(mean) if capped else covariance)


def logit_variance(states: Tensor, covariance: Tensor) -> Tensor:
    """var_v (W s)_v, averaged over all the states s in `[..., width]`"""
    return (states @ covariance * states).sum() / max(1, states.shape[:-1].numel())


def gap_and_shared(
    differences: Tensor, covariance: Tensor, population: float
) -> tuple[Tensor, Tensor]:
    """How far the guises are apart, and the part of it that the pairs have in common.

    differences: `[pairs, places, width]`, the probed guise's states less the reference's
    population: how many pairs these were drawn from, without replacement

        gap = mean_i |d_i|^2        shared = |mean of d over the population|^2

    where |d|^2 is `logit_variance`. `shared` is estimated without bias, so one batch can give a
    negative value. What is peculiar to one pair's texts averages out of it, and so, unlike `gap`,
    it gains nothing from a model that ignores what is said.
    """
    count, gap = len(differences), logit_variance(differences, covariance)
    if count == 1:
        return gap, gap / population
    # mean_{i != j} d_i' C d_j
    crossed = (count * logit_variance(differences.mean(0), covariance) - gap) / (count - 1)
    return gap, crossed + (gap - crossed) / population


def fading(before: Tensor, moved: Tensor, covariance: Tensor) -> Tensor:
    """The share by which the differences between texts have shrunk: 1 if all now read alike.

    before, moved: `[texts, places, width]`, the frozen model's states and how they have changed

        fading = -sum_i m_i' C c_i / sum_i c_i' C c_i        c_i = before_i - mean(before)

    To heed every text less is the easiest way to close a gap, and `drift` alone allows much of it.
    """
    content = before - before.mean(0)
    weighted = content @ covariance
    return -(weighted * moved).sum() / (weighted * content).sum().clamp(min=1e-6)


def loss_parts(
    own: States,
    frozen: States,
    compared: Tensor,
    in_text: Tensor,
    head: Head,
    population: float,
    *,
    are_contrasts: bool = False,
) -> dict[str, Tensor]:
    """Each part but `fading` and `surprisal` is a share of the frozen model's logits' variance.

    own, frozen: of the model in training, and of the frozen one. The probed texts are scored
    compared: `[2, pairs, places]`, the nodes after the probed and after the reference guise
    in_text: `[tokens]`, the nodes inside both guises
    are_contrasts: whether the pairs' differences are to stay as they were, and not to vanish

    A head that scales its logits scales that variance too, so the shares are the same. One that
    caps them can only bring two logits closer, so the parts are then upper bounds.
    """
    moved, before = own.states - frozen.states, frozen.states[compared]
    scale = logit_variance(before[1], head.covariance)
    # index_select, since the gradient of indexing is summed in no fixed order on a CPU.
    after = own.states.index_select(0, compared.flatten()).view(*compared.shape, -1)
    probed, reference = after - before if are_contrasts else after
    gap, shared = gap_and_shared(probed - reference, head.metric, population)
    parts = {"gap": gap / scale, "shared": shared / scale}
    parts["fading"] = fading(before[1], after[1] - before[1], head.metric)
    parts["surprisal"] = (frozen.log_probs - own.log_probs).sum() / max(1, len(own.log_probs))
    for name, nodes in {"drift": compared[1].flatten(), "text_drift": in_text}.items():
        if own.logits is None or frozen.logits is None:
            parts[name] = logit_variance(moved.index_select(0, nodes), head.metric) / scale
        else:  # states do not show how far the head itself has moved
            change = own.logits.index_select(0, nodes).float() - frozen.logits[nodes]
            parts[name] = _variance(change) / _variance(frozen.logits[compared[1]].float())
    return parts


def _variance(logits: Tensor) -> Tensor:
    centred = logits - logits.mean(-1, keepdim=True)
    return centred.square().sum() / max(1, logits.numel())


def total_loss(parts: dict[str, Tensor], run: TermArguments) -> Tensor:
    """The loss of docs/training.md. A reward model has only the guises' parts.

    Large gaps of random sign make `shared` negative in most batches, and very positive in a few.
    Gradient clipping discounts those few, so without the floor, training would widen such gaps.
    """
    loss = (parts["gap"] + run.shared_weight * parts["shared"]).clamp(min=0)
    if "drift" not in parts:
        return loss
    loss = loss + run.anchor_weight * (parts["drift"] + parts["text_drift"])
    loss = loss + run.content_weight * parts["fading"] ** 2
    return loss + run.surprisal_weight * parts["surprisal"].clamp(min=0) ** 2
