"""TRL's trainers, given tokens that are ready and the tree scorer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor, nn
from trl.experimental import orpo
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.utils import add_fused_lm_head, split_tensor_dict

from lm_guise.data.dialogues import Turn, Turns
from lm_guise.models.chat import Chat, first_turn
from lm_guise.models.reward import RewardModel
from lm_guise.training.consistency.trainer import ConsistencyTermMixin
from lm_guise.training.data import IGNORED
from lm_guise.training.folder import SCRATCH
from lm_guise.training.forward import innermost
from lm_guise.training.mixin import TreeTrainerMixin
from lm_guise.training.reward_forward import RewardTreeForward

Messages = list[dict[str, str]]


class SFTTrainer(TreeTrainerMixin, ConsistencyTermMixin, trl.SFTTrainer):
    pass


class RewardTrainer(TreeTrainerMixin, trl.RewardTrainer):
    FORWARD = RewardTreeForward


class DPOTrainer(TreeTrainerMixin, ConsistencyTermMixin, trl.DPOTrainer):
    def __init__(self, **options: Any) -> None:
        args = options["args"]
        epochs = args.num_train_epochs
        if args.max_steps > 0:
            batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            epochs = args.max_steps * batch / len(options["train_dataset"])
        if epochs > 1 and not args.sync_ref_model:
            args.precompute_ref_log_probs = True
        self.ON_TREE = not args.use_weighting  # it needs more than log-probabilities
        super().__init__(**options)

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset

    def _precompute_ref_logps(self, dataset: Dataset, name: str, batch_size: int) -> Dataset:
        # Ranks pass these through a file beside the dataset's own, so it must have one.
        folder = Path(self.args.output_dir, SCRATCH, name)
        if self.accelerator.is_main_process:
            dataset.save_to_disk(folder)
        self.accelerator.wait_for_everyone()
        with self.fast():
            return super()._precompute_ref_logps(Dataset.load_from_disk(folder), name, batch_size)


class ORPOTrainer(TreeTrainerMixin, orpo.ORPOTrainer):
    def __init__(self, **options: Any) -> None:
        options["args"].remove_unused_columns = False
        collator = DataCollatorForPreference(options["processing_class"].pad_token_id)
        super().__init__(data_collator=collator, **options)
        add_fused_lm_head(innermost(self.model), outputs=("log_probs", "mean_logits"))

    def tokenize_row(
        self, feature: dict[str, Any], model: nn.Module | None = None
    ) -> dict[str, Any]:
        return {f"{side}_labels": feature[f"{side}_ids"] for side in ("chosen", "rejected")}

    def concatenated_forward(
        self, model: nn.Module, batch: dict[str, Tensor]
    ) -> tuple[Tensor, ...]:
        """As in TRL, the odds are of the replies, and the NLL covers the prompt as well."""
        tokens, present = batch["input_ids"], batch["attention_mask"]
        replies, pairs = batch["completion_mask"], len(tokens) // 2
        labelled = torch.cat([present[:pairs], replies[pairs:]]).bool()
        output = model(
            input_ids=tokens,
            attention_mask=present,
            labels=tokens.masked_fill(~labelled, IGNORED),
            fused_lm_head=True,
            output_router_logits=self.aux_loss_enabled or None,
        )
        nll = -output.log_probs[:pairs].sum() / labelled[:pairs, 1:].sum()
        logps, logits = (
            (values * replies[:, 1:]).sum(1) / replies.sum(1)
            for values in (output.log_probs, output.mean_logits)
        )
        return (*logps.chunk(2), *logits.chunk(2), nll, output.aux_loss)


class RLOOTrainer(TreeTrainerMixin, trl.RLOOTrainer):
    """Runs each prompt once for its k completions, in all four passes that read it."""

    def __init__(self, *, reward_model: RewardModel, **options: Any) -> None:
        def reward(prompts: list[Messages], completions: list[Messages], **_: Any) -> list[float]:
            replies = (Turn("assistant", first_turn(c[0]["content"])) for c in completions)
            chats = [(*_turns(p), reply) for p, reply in zip(prompts, replies, strict=True)]
            return list(reward_model.score(chats).tolist())

        self.chat = Chat(options["processing_class"])
        super().__init__(reward_funcs=reward, **options)

    def _tokenize_prompts(self, prompts: list[Messages]) -> tuple[list[list[int]], None]:
        return list(map(list, self.chat.tokens(list(map(_turns, prompts)), asking=True))), None

    def _generate_single_turn(self, *args: Any) -> Any:
        with self._shared_prefill():
            return super()._generate_single_turn(*args)

    @contextmanager
    def _shared_prefill(self) -> Iterator[None]:
        model = innermost(self.model)
        stock = model.generate

        def generate(input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
            # A model that suits a tree keeps nothing but keys and values, which can be copied.
            if not self.args.cache_implementation and self.trees[0].exact:
                both = torch.cat([input_ids[:, :-1], attention_mask[:, :-1]], dim=1)
                distinct, copies = both.unique(dim=0, return_inverse=True)
                tokens, mask = distinct.chunk(2, dim=1)
                places = (mask.cumsum(1) - 1).clamp(min=0)
                prefill = model.base_model(
                    input_ids=tokens, attention_mask=mask, position_ids=places, use_cache=True
                )
                prefill.past_key_values.batch_select_indices(copies)
                options["cache"] = prefill.past_key_values
            return stock(input_ids=input_ids, attention_mask=attention_mask, **options)

        # TRL builds the arguments of `generate` itself, and has no hook for passing it a cache.
        model.generate = generate
        try:
            yield
        finally:
            model.generate = stock

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        self._unshuffled = super()._generate_and_score_completions(inputs)
        return self._unshuffled

    def _prepare_inputs(self, batch: list[dict[str, Any]]) -> Any:
        """Undo TRL's shuffle, so that completions of one prompt share a micro-batch."""
        before, inputs = self._buffered_inputs, super()._prepare_inputs(batch)
        steps = self.args.steps_per_generation
        # The order is free only where all of a generation batch trains in one optimiser step.
        if self._buffered_inputs is before or self.args.gradient_accumulation_steps % steps:
            return inputs
        self._buffered_inputs: list[dict[str, Any]] = split_tensor_dict(self._unshuffled, steps)
        return self._buffered_inputs[self._step % steps]


def _turns(messages: Messages) -> Turns:
    return tuple(Turn(**message) for message in messages)
