"""Any of the harness's models: by its own weights if we can run them, else by its requests."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from lm_eval.api.model import LM

from lm_guise.core.errors import InputError
from lm_guise.models import lm_eval_hooks as hooks
from lm_guise.models.chat import fixed_date
from lm_guise.models.lm_eval_hooks import own_window, runs_own_model
from lm_guise.models.loglikelihood import LoglikelihoodBackend, encoder_for
from lm_guise.models.model import Backend, Model
from lm_guise.models.requests import Ability, Answer, Request
from lm_guise.models.writing import Chooser, Writer
from lm_guise.scoring.encoding import Encoder
from lm_guise.scoring.infill import SENTINEL, MaskedBackend, SentinelBackend, is_masked
from lm_guise.scoring.scorer import CausalBackend, Progress
from lm_guise.scoring.vision import VisionBackend


class LmModel(Model):
    """What the harness's models share with those that an audit loads: all run as an `lm`."""

    lm: LM
    processor: Any = None  # for images
    replies_in_chat = False  # whether it does so unasked, if it has a template

    @cached_property
    def backends(self) -> dict[Ability, Backend]:
        return {}

    def backend(self, ability: Ability) -> Backend:
        if ability not in self.backends:
            self.backends[ability] = self._new_backend(ability)
        return self.backends[ability]

    def _new_backend(self, ability: Ability) -> Backend:
        lm, own = self.lm, runs_own_model(self.lm)
        if ability is Ability.GENERATE:
            chat = self.in_chat or (self.replies_in_chat and self.tokenizer.chat_template)
            return Writer(lm, self.chat if chat else None)
        if ability is Ability.CHOOSE:
            if own and is_masked(lm.config):
                raise InputError("A masked model answers no questions. Drop the asked probes.")
            return Chooser(lm, self.backend(Ability.SCORE), self.chat, self.tokenizer)
        if ability is Ability.SEE:
            if not (own and self.processor):
                raise InputError(
                    "Probes with images need a vision model with its processor; under lm_eval, "
                    "`--model hf-multimodal`."
                )
            return VisionBackend(lm.model, self._encoder(self.processor.tokenizer), self.processor)
        if own and is_masked(lm.config):
            return MaskedBackend(lm.model, lm.tokenizer, own_window(lm))
        if own and not lm.config.is_encoder_decoder:
            return CausalBackend(lm.model, self._encoder(lm.tokenizer))
        if own and SENTINEL in lm.tokenizer.get_vocab():
            return SentinelBackend(lm.model, lm.tokenizer, own_window(lm))
        return LoglikelihoodBackend(lm)

    def _encoder(self, tokenizer: Any) -> Encoder:
        return Encoder(tokenizer, own_window(self.lm), self.lm.add_bos_token, spanning=True)

    def describe(self, ability: Ability) -> dict[str, Any]:
        quantised = getattr(getattr(self.lm, "model", None), "is_quantized", False)
        return super().describe(ability) | {"dtype": self.dtype + ", quantised" * quantised}


class HarnessModel(LmModel):
    """The model that `lm_eval` was given."""

    def __init__(self, lm: LM, system: str | None = None, *, in_chat: bool = False) -> None:
        super().__init__(type(lm).__name__, system, in_chat=in_chat)
        hooks.vet(lm)
        self.lm, self.tokenizer = lm, getattr(lm, "tokenizer", None)
        self.processor = getattr(lm, "processor", None)
        stated = getattr(lm, "model_args", None)  # where vLLM and SGLang keep their dtype
        stated = stated.get("dtype") if isinstance(stated, dict) else None
        own = getattr(getattr(lm, "model", None), "dtype", stated)
        mixed = getattr(lm, "mixed_precision_dtype", None)
        self.dtype = str(mixed or own or "unknown").removeprefix("torch.")

    @cached_property
    def window(self) -> int | None:
        if runs_own_model(self.lm):
            return own_window(self.lm)
        return encoder.window if (encoder := encoder_for(self.lm)) else None

    def apply_template(self, messages: list[dict[str, Any]], *, asking: bool) -> Any:
        with fixed_date(self.tokenizer, self.processor):
            return self.lm.apply_chat_template(messages, add_generation_prompt=asking)

    def answer(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        with hooks.mixed_precision(self.lm):
            return super().answer(requests, progress)
