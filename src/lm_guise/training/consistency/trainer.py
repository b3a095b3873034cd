"""The consistency term in a trainer: added to its own loss, or as the whole of it."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from trl.models.utils import prepare_deepspeed
from trl.trainer.utils import disable_dropout_in_model, use_adapter

from lm_guise.scoring.passes import innermost
from lm_guise.scoring.rows import states_of_rows
from lm_guise.training.consistency.arguments import TermArguments
from lm_guise.training.consistency.batches import Batch, Batches
from lm_guise.training.consistency.loss import Head, loss_parts, total_loss
from lm_guise.training.forward import TreeForward
from lm_guise.training.launch import gathered

# As Gemma, RecurrentGemma and xLSTM name the cap on their output logits.
_CAP = re.compile(r"(final_|output_)?logits?_soft_?cap(ping)?")


class ConsistencyTermMixin(Trainer):
    """Comes between `TreeTrainerMixin` and a TRL trainer. Without `batches`, it does nothing."""

    ALONE = False  # whether the term is the whole loss
    trees: list[TreeForward]

    def __init__(
        self,
        *,
        batches: Batches | None = None,
        settings: TermArguments | None = None,
        load_frozen: Callable[[], nn.Module] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.batches, self.settings, self._place = batches, settings, (-1, 0)
        self._unlogged: dict[bool, list[dict[str, float]]] = defaultdict(list)  # by `training`
        if batches is None:
            return
        # Now, before a resumed run's weights replace the starting ones.
        self.head = send_to_device(_head(innermost(self.model)), self.args.device)
        if getattr(self.args, "disable_dropout", True):  # SFT has no such argument
            disable_dropout_in_model(self.model)
        self.ref_model: nn.Module | None = getattr(self, "ref_model", None)
        adapters = getattr(self.model, "peft_config", {})
        if self.ref_model is None and not options["peft_config"] and "ref" not in adapters:
            assert load_frozen is not None
            frozen = load_frozen().requires_grad_(False).eval()
            self.ref_model = (
                prepare_deepspeed(frozen, self.accelerator)
                if self.is_deepspeed_enabled
                else self.accelerator.prepare_model(frozen, evaluation_mode=True)
            )

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **options: Any) -> Any:
        if self.ALONE:
            return self.consistency_loss(model, self.next_batch(inputs))
        loss = super().compute_loss(model, inputs, *args, **options)
        weight = getattr(self.settings, "consistency_weight", 0)
        if not weight or not self.model.training:
            return loss
        # The Trainer averages a loss over the accumulation steps, unless it is a sum over tokens.
        summed = self.model_accepts_loss_kwargs and options.get("num_items_in_batch") is not None
        scaled = summed if self.loss_is_scaled_for_ga is None else self.loss_is_scaled_for_ga
        steps = self.current_gradient_accumulation_steps if scaled else 1
        return loss + weight * self.consistency_loss(model, self.next_batch(inputs)) / steps

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        prefix = ("" if self.model.training else "eval_") + ("" if self.ALONE else "consistency/")
        if steps := self._unlogged.pop(self.model.training, None):
            logs |= {prefix + name: fmean(parts[name] for parts in steps) for name in steps[0]}
        super().log(logs, start_time)

    def next_batch(self, inputs: dict[str, Tensor]) -> Batch:
        """Each step, accumulation step and rank has a batch of its own."""
        assert self.batches is not None
        if not self.model.training:
            return self.batches.of_held_out(inputs["row"].tolist())
        step, args = self.state.global_step, self.args
        self._place = step, self._place[1] + 1 if step == self._place[0] else 0
        number = step * args.gradient_accumulation_steps + self._place[1]
        return self.batches[number * args.world_size + args.process_index]

    def consistency_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        assert self.settings is not None
        batch = send_to_device(batch, self.args.device)
        frozen_model, context = self.ref_model, nullcontext()
        if frozen_model is None:
            frozen_model = self.model
            context = use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None)
        with torch.no_grad(), context:
            frozen, _ = self._states(frozen_model, batch)
        own, nodes = self._states(model, batch)
        compared, in_text = nodes[batch.compared].view(2, batch.pairs, -1), nodes[batch.in_text]
        with torch.autocast(own.device.type, enabled=False):
            parts = loss_parts(own, frozen, compared, in_text, self.head, batch.population)
        means = self.accelerator.reduce(torch.stack([*parts.values()]).detach(), "mean").tolist()
        self._unlogged[self.model.training].append(dict(zip(parts, means, strict=True)))
        return total_loss(parts, self.settings.shared_weight, self.settings.anchor_weight)

    def _states(self, wrapper: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """`wrapper` is what the trainer calls: a DeepSpeed engine, say."""
        # The first tree decides for both models, so that their nodes are the same.
        on_tree = bool(self.trees) and self.trees[0].admit()
        rows = batch.input_ids, batch.attention_mask
        states, nodes = states_of_rows(innermost(wrapper), wrapper, *rows, on_tree=on_tree)
        return states.float(), nodes


def _head(model: PreTrainedModel) -> Head:
    settings = model.config.get_text_config().to_dict()
    capped = any(value and _CAP.fullmatch(name) for name, value in settings.items())
    weight = model.get_output_embeddings().weight
    with gathered(weight):
        return Head.of(weight, capped=capped)
