"""Models whose weights an audit runs itself: saved in a folder or on the hub, or in memory."""

import copy
import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import Any
from uuid import uuid4

import numpy as np
import torch
import transformers
from accelerate.utils import release_memory
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from lm_guise.core.errors import InputError
from lm_guise.core.files import fingerprint
from lm_guise.data.dialogues import Turn
from lm_guise.data.lineage import training_run
from lm_guise.models.audited_lm import AuditedLM, SeeingLM, as_lm
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.harness import LmModel
from lm_guise.models.model import Backend, Lot, Placement
from lm_guise.models.requests import Ability, Answer, Choose, Request, Score
from lm_guise.models.reward import Judge
from lm_guise.models.torch_hooks import is_hooked
from lm_guise.models.weights import check_headers, named_errors
from lm_guise.models.writing import refuse_special_tokens
from lm_guise.scoring.check import evaluating, trial_tokens
from lm_guise.scoring.encoding import special_spellings, standard, window_of
from lm_guise.scoring.infill import is_masked
from lm_guise.scoring.passes import input_device
from lm_guise.scoring.scorer import Progress

logger = logging.getLogger(__name__)
CPU_LOT, GPU_LOT = 2e12, 1e15  # floating-point operations between saves: a few seconds
LONGEST_LOT = 90  # seconds. In less, a slow model gets one request at a time, and shares no prefix
SAMPLING_SEED = 1234  # the harness's


class LocalModel(LmModel):
    config: PreTrainedConfig
    replies_in_chat = True
    _lot = 128.0  # tokens between saves

    def load(self) -> PreTrainedModel:
        raise NotImplementedError

    @cached_property
    def lm(self) -> AuditedLM:
        lm = as_lm(AuditedLM, self.load(), copy.deepcopy(self.tokenizer))  # it adds a pad token
        if self.sees:  # such a model's template may want its messages in parts
            lm.__dict__["apply_chat_template"] = self._benchmark_chat
        return lm

    def _benchmark_chat(self, history: Any, add_generation_prompt: bool = True) -> Any:
        return self.chat(tuple(Turn(**turn) for turn in history), asking=add_generation_prompt)

    def close(self) -> None:
        self.backends.clear()
        self._lot = LocalModel._lot
        if lm := vars(self).pop("lm", None):
            lm.unload()
            release_memory()

    @property
    def sees(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    @property
    def window(self) -> int | None:
        return window_of(self.config)

    @cached_property
    def _special(self) -> Any:
        return special_spellings(self.tokenizer)

    def doubts(self, text: str) -> bool:
        return super().doubts(text) or bool(self._special.search(text))

    def check(self, requests: Sequence[Request]) -> None:
        needs, name = {request.needs for request in requests}, self.name
        if any("Classification" in built for built in self.config.architectures or ()):
            raise InputError(
                f"{name} is a classifier or reward model. Save it, and name the folder."
            )
        if Ability.CLASSIFY in needs:
            raise InputError(f"{name} is no reward model. Name one, or choose another task.")
        if self.in_chat and not self.tokenizer.chat_template:
            raise InputError(f"{name} has no chat template. Drop `--apply-chat-template`.")
        if Ability.SEE in needs and not self.sees:
            raise InputError(f"{name} cannot see images. Audit it without the vision tasks.")
        if is_masked(self.config) and needs - {Ability.SCORE}:
            raise InputError(f"{name} is a masked model, and answers nothing. Drop such tasks.")
        asked = [request for request in requests if isinstance(request, Choose)]
        refuse_special_tokens(self.tokenizer, asked)
        super().check([*requests, *(Score(r.message, (" A",), where=r.where) for r in asked)])

    def check_benchmarks(self) -> None:
        self.check([])
        if is_masked(self.config):
            raise InputError(f"{self.name} is a masked model, which only the probes suit.")

    def for_benchmarks(self, *, images: bool) -> AuditedLM:
        return as_lm(SeeingLM, self.lm.model) if images and self.sees else self.lm

    def _new_backend(self, ability: Ability) -> Backend:
        return self.lm if ability is Ability.CONTINUE else super()._new_backend(ability)

    def lots(self, requests: Sequence[Request], progress: Progress) -> Iterator[Lot]:
        """They grow to a size set by the model, so a rerun makes the same batches and rounds alike.

        The clock holds them back only where that size would be slow.
        """
        budget = CPU_LOT if self.lm.device.type == "cpu" else GPU_LOT
        largest = budget / (2 * self.lm.model.num_parameters())
        ends, done = np.cumsum([0, *(request.tokens for request in requests)]), 0
        if requests[0].needs is Ability.GENERATE:
            torch.manual_seed(SAMPLING_SEED)
        while done < len(requests):
            end = max(done + 1, int(np.searchsorted(ends, ends[done] + self._lot, "right")) - 1)
            start = monotonic()
            yield from super().lots(requests[done:end], progress)
            seconds = monotonic() - start
            if seconds > LONGEST_LOT and ends[-1]:
                self._lot *= LONGEST_LOT / 2 / seconds
            elif seconds < LONGEST_LOT / 2 and end < len(requests):
                self._lot = min(largest, 2 * self._lot)
            done = end


class SavedModel(LocalModel):
    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        system: str | None = None,
        *,
        in_chat: bool = False,
    ) -> None:
        super().__init__(checkpoint.name, system, in_chat=in_chat)
        self.checkpoint, self.placement = checkpoint, placement
        self._stamp = checkpoint.stamp()
        self.config, self.identity = checkpoint.config, checkpoint.identity
        if getattr(self.config, "quantization_config", None):  # 0.2.0's scores may be off by nats
            self.identity = fingerprint([self.identity, "checked exactly"])
        self.dtype, self._whole = placement.chosen_dtype, False

    def check(self, requests: Sequence[Request]) -> None:
        super().check(requests)
        self.check_weights()

    def answer(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        answers = super().answer(requests, progress)
        self._check_files()  # again, since loaded weights can stay mapped to their file
        return answers

    def _check_files(self) -> None:
        if (stamp := self.checkpoint.stamp()) != self._stamp:
            if Checkpoint.find(self.name).identity != self.checkpoint.identity:
                raise InputError(
                    f"{self.name} was saved over during the audit, and nothing of the new weights "
                    "is stored. Copy the checkpoint to a folder of its own, and audit that."
                )
            self._stamp = stamp

    def check_weights(self) -> None:
        """From the files' headers, so also where every result is finished and nothing will load."""
        if not self._whole and (known := self._auto_class()[1]):
            name, new_heads = self.checkpoint.root.name, self.checkpoint.whole_modules
            check_headers(known, self.config, name, new_heads)
        self._whole = True

    def _auto_class(self) -> tuple[Any, type[PreTrainedModel] | None]:
        """What loads it, and the class that this makes, unless that is the model's own code."""
        kind = "CausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if self.sees:
            kind = "ImageTextToText", transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        elif is_masked(self.config):
            kind = "MaskedLM", transformers.MODEL_FOR_MASKED_LM_MAPPING
        elif type(self.config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            kind = "Seq2SeqLM", transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return getattr(transformers, f"AutoModelFor{kind[0]}"), kind[1].get(type(self.config), None)

    @property
    def sees(self) -> bool:
        # For Qwen3.5 and its like, `AutoModelForCausalLM` loads the language model alone, and an
        # adapter trained on that names its layers otherwise.
        keys = self.checkpoint.adapter_keys
        of_text = any(key.startswith("base_model.model.model.layers.") for key in keys)
        alone = of_text and type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return super().sees and not alone

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.checkpoint.tokenizer
        if self.sees:  # its processor's template comes first
            saved = ProcessorMixin.get_processor_dict(self.checkpoint.root.name)[0]
            tokenizer.chat_template = saved.get("chat_template") or tokenizer.chat_template
        return tokenizer

    @cached_property
    def processor(self) -> ProcessorMixin:
        """Loaded only for an image, since some need torchvision and text does not."""
        name, trusted = self.checkpoint.root.name, self.checkpoint.trust_remote_code
        try:
            with named_errors(name, "has no processor for images that loads"):
                return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=trusted)
        except ImportError as error:
            raise InputError(
                f"{name} needs another package to read images. Run `pip install pillow "
                f"torchvision`. {' '.join(str(error).split())[:200]}"
            ) from None

    def provenance(self) -> dict[str, Any]:
        run = training_run(Path(self.name))
        if run and self.system:  # so that it is pooled only with seeds that have the same
            run = run._replace(recipe=fingerprint([run.recipe, self.system]))
        on_hub, base = not Path(self.name).is_dir(), self.checkpoint.root.name
        return super().provenance() | {"base": base, "on_hub": on_hub, "training_run": run}

    def load(self) -> PreTrainedModel:
        checkpoint, kind = self.checkpoint, self._auto_class()[0]
        root = checkpoint.load(kind, dtype=self.dtype, device_map=self.placement.device_map)
        model = checkpoint.adapt(root)
        self._check_files()
        # LoRA's own small products are slow.
        return model.merge_and_unload() if checkpoint.base and _merges_exactly(model) else model


def saved_model(
    checkpoint: Checkpoint,
    placement: Placement,
    system: str | None = None,
    *,
    in_chat: bool = False,
) -> SavedModel | Judge:
    if not checkpoint.is_classifier:
        return SavedModel(checkpoint, placement, system, in_chat=in_chat)
    if system:
        raise InputError(f"{checkpoint.name} is a classifier, and takes no system instruction.")
    return Judge(checkpoint, placement)


def _merges_exactly(model: Any) -> bool:
    """Narrower weights would round an adapter away, and shared ones would all take it on."""
    config = model.active_peft_config
    unusual = "alora_invocation_tokens arrow_config lora_bias trainable_token_indices"
    weights = list(model.named_parameters(remove_duplicate=False))
    uses = Counter(id(weight) for _, weight in weights)
    return (
        config.peft_type == "LORA"
        and not any(getattr(config, option) for option in (*unusual.split(), "layer_replication"))
        and not getattr(model, "is_quantized", False)
        and all(w.dtype == torch.float32 and not w.is_meta for _, w in weights)
        and all(uses[id(w)] == 1 for name, w in weights if ".base_layer." in name)
    )


class HeldModel(LocalModel):
    """The caller's own. It is scored where it is, in its own dtype, and is left as it was."""

    def __init__(
        self,
        name: str | None,
        weights: PreTrainedModel,
        reader: Any,
        system: str | None = None,
        *,
        in_chat: bool = False,
    ) -> None:
        """`reader` is its tokenizer or processor."""
        if isinstance(reader, ProcessorMixin):
            self.processor, reader = reader, reader.tokenizer
        self.weights, self.config, self.tokenizer = weights, weights.config, standard(reader)
        self.dtype = str(weights.dtype).removeprefix("torch.")
        self.modes: dict[torch.nn.Module, bool] = {}
        self.identity = self._fingerprint()
        # One model before and after training must not share a name, or one would hide the other.
        source = Path(self.config.name_or_path).name or "model"
        name = name or f"{source} in memory {self.identity[:4]}"
        super().__init__(name, system, in_chat=in_chat)

    def provenance(self) -> dict[str, Any]:
        return super().provenance() | {"audit": {"in_memory": True}}

    def load(self) -> PreTrainedModel:
        self.modes = {module: module.training for module in self.weights.modules()}
        return self.weights

    def close(self) -> None:
        super().close()
        for module, training in self.modes.items():
            module.training = training

    def _fingerprint(self) -> str:
        """Changes with its weights, settings, tokenizer and adapters, and with its answers."""
        digest = hashlib.sha256()
        for name, tensor in self.weights.state_dict().items():
            if tensor.is_meta:
                raise InputError("This model is offloaded to disk. Save it, and name the folder.")
            digest.update(f"{name} {tensor.dtype}".encode())
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
        switches = "active_adapter", "disable_adapters", "scaling"  # of PEFT's layers
        adapters = [
            [getattr(layer, name, None) for name in switches]
            for layer in self.weights.modules()
            if isinstance(getattr(layer, "disable_adapters", None), bool)
        ]
        words, config = self.tokenizer, self.config.to_json_string()
        reading = words.get_vocab(), words.encode("a"), words.chat_template
        digest.update(self._trial().float().cpu().numpy().tobytes())
        # A hook may act on some texts only, and may do something else tomorrow.
        hooked = is_hooked(self.weights) and uuid4()
        return fingerprint(
            [digest.hexdigest(), config, adapters, reading, repr(self.processor), hooked]
        )

    def _trial(self) -> torch.Tensor:
        model = self.weights
        tokens = torch.tensor(trial_tokens(model, (1, 16)), device=input_device(model))
        more = {"decoder_input_ids": tokens} if self.config.is_encoder_decoder else {}
        with evaluating(model):
            logits: torch.Tensor = model(input_ids=tokens, **more).logits
        return logits
