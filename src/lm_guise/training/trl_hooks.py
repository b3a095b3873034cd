"""The private names of TRL's that the trainers use. Each class comes before TRL's as a base."""

from typing import Any

from datasets import Dataset
from transformers import Trainer
from trl.trainer.utils import split_tensor_dict


class NoTelemetry(Trainer):
    def _send_telemetry(self) -> None:
        """TRL would report the run to the model hub, whose switch is read only on import."""


class DPOHooks(Trainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        """The rows are tokens already. Only SFT has `skip_prepare_dataset`."""
        return dataset


class RLOOHooks(Trainer):
    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None]:
        return self.tokens_of(prompts), None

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
