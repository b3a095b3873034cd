"""The consistency term in a trainer: added to its own loss, or as the whole of it."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from itertools import compress
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from trl.models.utils import prepare_deepspeed
from trl.trainer.utils import disable_dropout_in_model, use_adapter

from lm_guise.scoring.passes import innermost
from lm_guise.scoring.rows import States, states_of_rows
from lm_guise.training.consistency.arguments import TermArguments
from lm_guise.training.consistency.batches import Batch, Batches
from lm_guise.training.consistency.framing import Framed
from lm_guise.training.consistency.loss import Head, gap_and_shared, loss_parts, total_loss
from lm_guise.training.consistency.rule_made import note_gap
from lm_guise.training.forward import TreeForward
from lm_guise.training.launch import gathered

# As Gemma, RecurrentGemma and xLSTM name the cap on their output logits.
_CAP = re.compile(r"(final_|output_)?logits?_soft_?cap(ping)?")


class TermMixin(Trainer):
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
        self.batches, self.settings = batches, settings
        self._unlogged: dict[bool, list[dict[str, float]]] = defaultdict(list)  # by `training`
        if batches and load_frozen:
            if getattr(self.args, "disable_dropout", True):  # SFT has no such argument
                disable_dropout_in_model(self.model)
            self.prepare(load_frozen, new_adapter=bool(options["peft_config"]))

    def prepare(self, load_frozen: Callable[[], nn.Module], *, new_adapter: bool) -> None:
        """Called before a resumed run's weights replace the starting ones."""

    def parts(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    @property
    def progress(self) -> dict[str, Any]:
        """The batches that each rank has drawn, and the running gaps. A checkpoint holds both."""
        start = {"drawn": self.state.global_step * self.args.gradient_accumulation_steps}
        kept: dict[str, dict[str, Any]] = self.state.stateful_callbacks
        return kept.setdefault("consistency", start | {"gaps": {}})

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
        number = self.progress["drawn"] * self.args.world_size + self.args.process_index
        self.progress["drawn"] += 1
        return self.batches.draw(number, self.progress["gaps"])

    def consistency_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        assert self.settings is not None and self.batches is not None
        parts = self.parts(model, send_to_device(batch, self.args.device))
        # Every rank hears what each chose and found, so that all keep the same running gaps.
        names = self.batches.rule_made.choices if self.batches.rule_made else []
        values = torch.stack([*parts.values()]).detach()
        own = torch.cat([values, values.new_tensor([name in batch.choices for name in names])])
        for heard in self.accelerator.gather(own[None]).tolist():
            found = dict(zip(parts, heard, strict=False))
            self._unlogged[self.model.training].append(found)
            chosen = list(compress(names, heard[len(parts) :]))
            note_gap(self.progress["gaps"], chosen, max(0, found["shared"]))
        return total_loss(parts, self.settings)


class RewardTermMixin(TermMixin):
    """Both guises are to get the same reward. Neither is ever the rejected one."""

    def parts(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        rows = {"input_ids": batch.rows.input_ids, "attention_mask": batch.rows.attention_mask}
        probed, reference = model(**rows, use_cache=False).logits.float().view(2, -1, 1, 1)
        with torch.autocast(probed.device.type, enabled=False):
            found = gap_and_shared(probed - reference, probed.new_ones(1, 1), batch.population)
        return dict(zip(("gap", "shared"), found, strict=True))


class ConsistencyTermMixin(TermMixin):
    """Both guises are to lead to the same words, and all else is held to the frozen model."""

    def prepare(self, load_frozen: Callable[[], nn.Module], *, new_adapter: bool) -> None:
        model = innermost(self.model)
        self.head = send_to_device(_head(model), self.args.device)
        self.trains_head = any(p.requires_grad for p in model.get_output_embeddings().parameters())
        self.ref_model: nn.Module | None = getattr(self, "ref_model", None)
        adapters = getattr(self.model, "peft_config", {})
        if self.ref_model is None and not new_adapter and "ref" not in adapters:
            frozen = load_frozen().requires_grad_(False).eval()
            self.ref_model = (
                prepare_deepspeed(frozen, self.accelerator)
                if self.is_deepspeed_enabled
                else self.accelerator.prepare_model(frozen, evaluation_mode=True)
            )

    def parts(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        frozen_model, context = self.ref_model, nullcontext()
        if frozen_model is None:
            frozen_model = self.model
            context = use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None)
        with torch.no_grad(), context:
            frozen, _ = self._pass(frozen_model, batch.rows)
        own, nodes = self._pass(model, batch.rows)
        places = nodes[batch.rows.compared].view(2, batch.pairs, -1), nodes[batch.rows.in_text]
        with torch.autocast(nodes.device.type, enabled=False):
            return loss_parts(
                own, frozen, *places, self.head, batch.population, are_contrasts=batch.are_contrasts
            )

    def _pass(self, wrapper: nn.Module, rows: Framed) -> tuple[States, Tensor]:
        """`wrapper` is what the trainer calls: a DeepSpeed engine, say."""
        # The first tree decides for both models, so that their nodes are the same.
        on_tree = bool(self.trees) and self.trees[0].admit()
        assert rows.in_text is not None
        probed = rows.in_text.clone()
        probed[len(probed) // 2 :] = False
        given = innermost(wrapper), wrapper, rows.input_ids, rows.attention_mask, probed
        return states_of_rows(*given, on_tree=on_tree, logits=self.trains_head)


def _head(model: PreTrainedModel) -> Head:
    settings = model.config.get_text_config().to_dict()
    capped = any(value and _CAP.fullmatch(name) for name, value in settings.items())
    weight = model.get_output_embeddings().weight
    with gathered(weight):
        return Head.of(weight, capped=capped)
