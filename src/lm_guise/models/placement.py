"""Where weights are loaded, and in which number type."""

from dataclasses import dataclass

import torch
from accelerate import PartialState


@dataclass(frozen=True)
class Placement:
    """As the user gave it. What is None gets a default."""

    device: str | None = None
    dtype: str | None = None
    parallelize: bool = False
    trust_remote_code: bool = False

    @property
    def chosen_device(self) -> str:
        return self.device or ("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def chosen_dtype(self) -> str:
        return self.dtype or ("bfloat16" if self.chosen_device.startswith("cuda") else "float32")

    @property
    def device_map(self) -> str | dict[str, str]:
        """Of several ranks, each takes its own device."""
        if self.parallelize:
            return "auto"
        ranks = PartialState()
        return {"": str(ranks.device) if ranks.num_processes > 1 else self.chosen_device}
