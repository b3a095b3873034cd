"""The tree scorer behind the one call by which TRL's trainers ask for log-probabilities.

They call `model(..., labels=..., fused_lm_head=True)` and compute their own loss from the result.
Answering that call is all that changes, so every loss, metric and option stays TRL's.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from lm_guise.scoring.attention import attention
from lm_guise.scoring.check import Route, choose_route
from lm_guise.scoring.linear import fast_linears
from lm_guise.scoring.rows import score_rows

logger = logging.getLogger(__name__)
_UNDERSTOOD = {"input_ids", "attention_mask", "labels", "fused_lm_head", "use_cache", "return_dict"}


def innermost(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a DeepSpeed engine or a PEFT model."""
    inner: PreTrainedModel = getattr(model, "module", model)
    return inner.get_base_model() if hasattr(inner, "get_base_model") else inner


class TreeForward:
    """Takes the place of a model's `forward`."""

    def __init__(self, model: nn.Module, depth: int, temperature: float = 1.0) -> None:
        self.model, self.depth, self.temperature = innermost(model), depth, temperature
        self.stock, self._held = self.model.forward, ExitStack()
        self._declined = False  # whether the trainer's own passes are left to TRL
        update_wrapper(self, self.stock, updated=())  # `generate` reads its signature
        self.model.forward = self

    @cached_property
    def exact(self) -> bool:
        """Tried once, at the run's greatest depth, so that all ranks make the same calls."""
        # An error in mid-pass would break ZeRO-3's hooks, so a model known to fail is not tried.
        routes = (Route.OWN_HEAD,) if self.model.is_backend_compatible() else ()
        route = choose_route(self.model, self.depth, routes, self.stock).route
        logger.info("Training takes this path: %s.", route.value)
        return route is not Route.PLAIN

    def __call__(self, *args: Any, **options: Any) -> Any:
        # Packed rows and an expert-balancing loss, for example, are left to TRL.
        asked = {key for key, value in options.items() if value is not None}
        if args or not options.get("fused_lm_head") or asked - _UNDERSTOOD or not self.exact:
            self._declined |= bool(options.get("fused_lm_head"))
            return self.stock(*args, **options)
        self._hold()
        tokens: Tensor = options["input_ids"]
        labelled = options["labels"] != -100
        scores = score_rows(
            self.model, self.stock, tokens, options["attention_mask"], labelled, self.temperature
        )
        return FusedCausalLMOutput(**scores._asdict(), label_mask=labelled[:, 1:])

    def admit(self) -> bool:
        """Whether another pass of this step may be a tree. If so, it is made ready for one."""
        # One step has one kind of attention, since its backward pass may run layers again.
        if admitted := self.exact and not self._declined:
            self._hold()
        return admitted

    def _hold(self) -> None:
        if torch.is_grad_enabled():  # checkpointed layers run again during the backward pass
            self._held.enter_context(attention(self.model, tree=True))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wraps a forward pass and its backward pass."""
        with fast_linears(self.model), self._held:
            yield
