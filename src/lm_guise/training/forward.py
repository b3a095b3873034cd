"""The tree scorer behind the one call by which TRL's trainers ask for log-probabilities.

They call `model(..., labels=..., fused_lm_head=True)` and compute their own loss from the result.
Answering that call is all that changes, so every loss, metric and option stays TRL's.
"""

import logging
from contextlib import ExitStack
from functools import cached_property, update_wrapper
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutputWithPast
from trl.trainer.utils import FusedCausalLMOutput

from lm_guise.scoring.attention import attention, upload
from lm_guise.scoring.check import BRANCH, ScoringPath, choose_path, first_exact, trial_tokens
from lm_guise.scoring.passes import innermost, input_device, run_tree
from lm_guise.scoring.rows import score_rows, tree_of_rows

logger = logging.getLogger(__name__)
_INPUTS = frozenset({"input_ids", "attention_mask", "use_cache", "return_dict"})


class TreeForward:
    """Takes the place of a model's `forward`."""

    SIGN = "fused_lm_head"  # the argument by which a trainer's call is known
    UNDERSTOOD = _INPUTS | {"labels", SIGN}

    def __init__(self, model: nn.Module, depth: int, temperature: float = 1.0) -> None:
        self.model, self.depth, self.temperature = innermost(model), depth, temperature
        self.stock = self.model.forward
        self.step = ExitStack()  # a trainer enters it around a forward pass and its backward pass
        self._declined = False  # whether the trainer's own passes are left to TRL
        update_wrapper(self, self.stock, updated=())  # `generate` reads its signature
        self.model.forward = self

    @cached_property
    def exact(self) -> bool:
        """Tried once, at the run's greatest depth, so that all ranks make the same calls."""
        # An error in mid-pass would break ZeRO-3's hooks, so a model known to fail is not tried.
        path = self._check([ScoringPath.OWN_HEAD] if self.model.is_backend_compatible() else [])
        logger.info("Training takes this path: %s.", path.value)
        return path is not ScoringPath.PLAIN

    def __call__(self, *args: Any, **options: Any) -> Any:
        # Packed rows and an expert-balancing loss, for example, are left to TRL.
        asked = {key for key, value in options.items() if value is not None}
        from_trainer = self.SIGN in asked and options[self.SIGN] is not False
        if args or not from_trainer or asked - self.UNDERSTOOD or not self.exact:
            self._declined |= from_trainer
            return self.stock(*args, **options)
        self._hold()
        return self._output(options["input_ids"], options["attention_mask"], options.get("labels"))

    def _check(self, paths: list[ScoringPath]) -> ScoringPath:
        return choose_path(self.model, self.depth, paths, self.stock).path

    def _output(self, tokens: Tensor, present: Tensor, labels: Any) -> Any:
        labelled = labels != -100
        scores = score_rows(self.model, self.stock, tokens, present, labelled, self.temperature)
        return FusedCausalLMOutput(**scores._asdict(), label_mask=labelled[:, 1:])

    def admit(self) -> bool:
        """Whether another pass of this step may be a tree. If so, it is made ready for one."""
        # One step has one kind of attention, since its backward pass may run layers again.
        if admitted := self.exact and not self._declined:
            self._hold()
        return admitted

    def _hold(self) -> None:
        if torch.is_grad_enabled():  # checkpointed layers run again during the backward pass
            self.step.enter_context(attention(self.model, tree=True))


class RewardTreeForward(TreeForward):
    """For a reward model, so that the two sides of a pair share their prompt."""

    SIGN, UNDERSTOOD = "attention_mask", _INPUTS

    def _check(self, paths: list[ScoringPath]) -> ScoringPath:
        if not isinstance(self.model, GenericForSequenceClassification):
            return ScoringPath.PLAIN  # its head may read any of the tokens
        rows = trial_tokens(self.model, (3, max(self.depth, 2 * BRANCH)))
        rows[1, :-BRANCH], rows[2, :3] = rows[0, :-BRANCH], rows[0, :3]  # a late and an early fork
        tokens = upload(rows, input_device(self.model))

        def rewards(path: ScoringPath) -> Any:
            if path is ScoringPath.PLAIN:
                outputs = (self.stock(input_ids=row[None], use_cache=False) for row in tokens)
                return torch.cat([output.logits for output in outputs]).float()
            return self._output(tokens, torch.ones_like(tokens)).logits

        off_by = "its rewards were off by {:.1%}"
        return first_exact(self.model, paths, rewards, off_by, relative=True).path

    def _output(self, tokens: Tensor, present: Tensor, labels: Any = None) -> Any:
        """`[rows, 1]`: the head at each row's last token that is not padding, as transformers'."""
        places = torch.arange(tokens.shape[1], device=tokens.device)
        last = (places * (tokens != self.model.config.get_text_config().pad_token_id)).argmax(1)
        # The node of a row's last token is the one that would predict a token after it.
        following = F.pad(places == last[:, None], (1, 0))
        tree = tree_of_rows(F.pad(tokens, (0, 1)), F.pad(present, (0, 1)), following)
        hidden = run_tree(self.model, tree, self.model.base_model).last_hidden_state[0]
        nodes = upload(tree.source[np.argsort(tree.owner)], hidden.device)
        return SequenceClassifierOutputWithPast(logits=self.model.score(hidden[nodes]).float())
