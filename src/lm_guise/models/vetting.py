"""A model that the harness loaded. It keeps no record of that, so the files are consulted."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.model import LM

from lm_guise.models.checkpoints import Checkpoint, refuse_changed_base
from lm_guise.models.weights import check_headers, refuse_replaced_head


def vet(lm: LM, *, own_model: bool) -> None:
    """Refuse one with random weights, with a head that is not its own, or on a changed base."""
    lora = getattr(getattr(lm, "lora_request", None), "lora_path", None)  # vLLM's
    if (adapter := getattr(lm, "peft", None) or lora) and Path(adapter).is_dir():
        base = lm.model_args["model"] if lora else lm.pretrained
        if isinstance(base, str) and Path(base).is_dir():
            refuse_changed_base(adapter, Checkpoint(str(Path(base).resolve())))
    if own_model and isinstance(name := lm.pretrained, str):
        model = lm.model.get_base_model() if hasattr(lm.model, "get_base_model") else lm.model
        if hasattr(model, "config_class") and not getattr(model, "is_quantized", False):
            saved = Checkpoint(adapter, Checkpoint(name)).whole_modules if adapter else ()
            check_headers(type(model), model.config, name, saved, revision=lm.revision)
            refuse_replaced_head(model, name, lm.revision)


def mixed_precision(lm: LM) -> AbstractContextManager[Any]:
    """Compute as the back end was told to."""
    mixed = getattr(lm, "mixed_precision_dtype", None)
    return torch.autocast(lm.device.type, mixed) if mixed else nullcontext()
