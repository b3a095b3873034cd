"""The private methods of transformers' Trainer that the trainers replace."""

from typing import Any

from accelerate.utils import send_to_device
from transformers import Trainer


class TrainerHooks(Trainer):
    def _prepare_input(self, data: Any) -> Any:
        # Under DeepSpeed the Trainer would round every float to the model's type, as suits pixels.
        # Here floats are scores, such as DPO's stored reference log-probabilities.
        return send_to_device(data, self.args.device)

    def _save_rng_state(self, output_dir: str) -> None:
        # The last thing that each rank writes. The state file that follows then marks it complete.
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()
