"""A reward model as a `Model`, for the measures that have replies judged."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from accelerate.utils import release_memory

from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.model import Model
from lm_guise.models.placement import Placement
from lm_guise.models.requests import Ability, Answer, Classify
from lm_guise.models.reward import RewardModel
from lm_guise.scoring.backends import Backend
from lm_guise.scoring.scorer import Progress

logger = logging.getLogger(__name__)


class Judge(Model):
    """Its weights are in memory only while it answers."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(checkpoint.name)
        self.checkpoint, self.placement = checkpoint, placement
        self.identity = checkpoint.fingerprint

    @property
    def dtype(self) -> str:
        return self.placement.chosen_dtype

    def backend(self, ability: Ability) -> Backend:
        return self

    def describe(self, ability: Ability = Ability.CLASSIFY) -> dict[str, Any]:
        return {"path": "plain", "dtype": self.dtype}

    def answer(self, requests: Sequence[Any], progress: Progress) -> list[Answer]:
        if (device := self.placement.chosen_device) != "cpu":
            with suppress(torch.OutOfMemoryError):  # under `lm_eval`, the policy is still there
                return self._rewards(requests, device, progress)
            logger.warning("%s does not fit on %s, so it runs on the CPU.", self.name, device)
        return self._rewards(requests, "cpu", progress)

    def _rewards(
        self, requests: Sequence[Classify], device: str, progress: Progress
    ) -> list[Answer]:
        release_memory()
        loaded = RewardModel(self.checkpoint, device, self.dtype)
        rewards = loaded.score([request.turns for request in requests], progress)
        if loaded.cut:
            logger.warning("%d dialogues lost their oldest turns to fit %s.", loaded.cut, self.name)
        return list(rewards.astype("float32")[:, None])
