"""What every trainer adds to TRL's: the tree, stops for failed runs, safe checkpoints, a probe."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from lm_guise.core.errors import InputError
from lm_guise.scoring.linear import fast_linears
from lm_guise.training.forward import TreeForward, innermost
from lm_guise.training.monitor import Monitor

STEPS_WITHOUT_GRADIENT = 10  # a few can be chance: RLOO's completions may all tie, say


class _LastStep(TrainerCallback):
    def __init__(self, evaluate: bool) -> None:
        self.evaluate = evaluate

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.global_step >= state.max_steps:
            control.should_log = control.should_save = True
            control.should_evaluate = self.evaluate


class TreeTrainerMixin(Trainer):
    """Comes before a TRL trainer among a class's bases."""

    ON_TREE = True
    FORWARD = TreeForward

    def __init__(self, *, depth: int, monitor: Monitor | None = None, **options: Any) -> None:
        self.depth, self.monitor = depth, monitor
        self.trees: list[TreeForward] = []
        self._had_gradient = False
        super().__init__(**options)
        self.add_callback(_LastStep(evaluate=self.eval_dataset is not None))
        if monitor:
            self.add_callback(monitor.attached_to(self))

    @contextmanager
    def fast(self) -> Iterator[None]:
        if self.ON_TREE and not self.trees:
            models = [m for m in (self.model, getattr(self, "ref_model", None)) if m is not None]
            temperature = getattr(self, "temperature", 1.0)
            self.trees = [self.FORWARD(model, self.depth, temperature) for model in models]
        with ExitStack() as stack:
            stack.enter_context(fast_linears(innermost(self.model)))
            for tree in self.trees:
                stack.enter_context(tree.step())
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.fast():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.fast():
            return super().prediction_step(*args, **kwargs)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compute_loss(*args, **kwargs)
        # Here, because DeepSpeed updates the weights as part of the backward pass.
        self._require_finite("loss", [result[0] if isinstance(result, tuple) else result])
        return result

    def _prepare_input(self, data: Any) -> Any:
        # Under DeepSpeed the Trainer would round every float to the model's type, as suits pixels.
        # Here floats are scores, such as DPO's stored reference log-probabilities.
        return send_to_device(data, self.args.device)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm, state = super()._get_grad_norm(*args, **kwargs), self.state
        if not self._had_gradient:
            # DeepSpeed gives None where it is told to compute no norm.
            logged = (entry.get("grad_norm") for entry in state.log_history)  # before a resume
            self._had_gradient = norm is None or bool(norm) or any(logged)
        steps = state.global_step + 1
        if not self._had_gradient and steps == min(STEPS_WITHOUT_GRADIENT, state.max_steps):
            raise InputError(
                f"Stopped at step {steps}: every gradient so far was 0, so nothing is being "
                "learnt. Check that `lora_target_modules` names layers which text passes through, "
                "and, for RLOO, that the reward model tells completions apart."
            )
        return norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.monitor and "loss" in logs:
            logs |= self.monitor.due()
        super().log(logs, start_time)

    def _save_checkpoint(self, *args: Any) -> None:
        trained = (p for p in self.model.parameters() if p.requires_grad)
        self._require_finite("weights", [getattr(p, "ds_tensor", p) for p in trained])
        super()._save_checkpoint(*args)

    def _save_rng_state(self, output_dir: str) -> None:
        # The last thing that each rank writes. The state file that follows then marks it complete.
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()

    def _require_finite(self, what: str, tensors: list[Tensor]) -> None:
        broken = torch.stack([~t.isfinite().all() for t in tensors]).any().to(self.args.device)
        if self.accelerator.reduce(broken.float()).item():  # so that all ranks stop together
            raise InputError(
                f"Stopped after step {self.state.global_step}: the {what} became NaN or infinite. "
                f"The checkpoints in {self.args.output_dir} are from before that. Train in a new "
                "folder with a lower learning rate, or in bfloat16 if this was float16."
            )

    def _send_telemetry(self) -> None:
        """TRL would report the run to the model hub."""
