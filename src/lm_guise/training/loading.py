"""The weights that a run starts from, and the checks that can be made before they load."""

import logging
from collections.abc import Collection
from importlib.util import find_spec

from huggingface_hub import snapshot_download
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
    set_seed,
)
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from trl import get_quantization_config

from lm_guise.core.errors import InputError
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.weights import named_errors, refuse_missing_weights
from lm_guise.training.recipe import Recipe

logger = logging.getLogger(__name__)
# What transformers calls a classifier's own layers, which a language model lacks.
_CLASSIFIER_HEADS = ("score", "classifier", "pre_classifier", "pooler", "classification_head")


def find_start(recipe: Recipe, *, classifier: bool) -> Checkpoint:
    name, revision = recipe.model.model_name_or_path, recipe.model.model_revision
    if revision:  # as a folder, so that an adapter names the very weights it was trained on
        name = snapshot_download(name, revision=revision, ignore_patterns=["*.bin", "*.pth"])
    start = Checkpoint.find(name, trust_remote_code=recipe.config.trust_remote_code)
    if start.base and (start.base.base or not recipe.model.use_peft or classifier):
        raise InputError(
            f"{name} is an adapter, and only its own LoRA weights can be trained further. Merge it "
            "into its base first (PEFT's `merge_and_unload`), or start from the base."
        )
    if recipe.model.load_in_4bit or recipe.model.load_in_8bit:
        _check_quantisation(recipe)
    start.tokenizer.pad_token = start.tokenizer.pad_token or start.tokenizer.eos_token
    return start


def _check_quantisation(recipe: Recipe) -> None:
    flag = "`load_in_4bit`" if recipe.model.load_in_4bit else "`load_in_8bit`"
    if recipe.config.deepspeed and is_deepspeed_zero3_enabled():
        raise InputError(
            f"{flag} keeps the whole quantised model on each device, and ZeRO-3 would shard it. "
            f"Use `--deepspeed zero2`, or drop {flag}."
        )
    if not recipe.model.use_peft:
        raise InputError(f"Quantised weights cannot be trained. Set `use_peft`, or drop {flag}.")
    if not find_spec("bitsandbytes"):
        raise InputError(f"{flag} needs bitsandbytes: pip install bitsandbytes")


def load_start(recipe: Recipe, start: Checkpoint, *, classifier: bool) -> PreTrainedModel:
    config, settings = recipe.config, recipe.model
    options = {
        "dtype": settings.dtype,
        "attn_implementation": settings.attn_implementation,
        "trust_remote_code": config.trust_remote_code,
        "use_safetensors": True,
    }
    if quantisation := get_quantization_config(settings):
        options |= {"quantization_config": quantisation, "device_map": {"": config.device}}
    if classifier:
        options["num_labels"], settings.lora_task_type = 1, "SEQ_CLS"
    set_seed(config.seed)
    auto = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    with named_errors(start.root.name):
        model, report = auto.from_pretrained(start.root.name, output_loading_info=True, **options)
    new_heads = _CLASSIFIER_HEADS if classifier else start.whole_modules
    refuse_missing_weights(start.root.name, report, new_heads=new_heads)
    if classifier and recipe.run.small_head:
        _shrink_new_head(model, report["missing_keys"])
    for layer in model.modules():
        # At its first pass in eval mode, such a 4-bit layer would repack itself for a CPU kernel
        # that has no backward pass. The tree's check, evaluation and generation all make one.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if start.base:
        # One adapter then holds both stages, and TRL keeps a frozen copy as the reference.
        logger.info("Training %s further, with its own rank and alpha.", start.name)
        model = start.adapt(model, trainable=True)
    return model


def _shrink_new_head(model: PreTrainedModel, new: Collection[str]) -> None:
    """Not to zero: the tree is checked by comparing rewards, which must differ for that."""
    import deepspeed

    for name, layer in model.named_modules():
        if f"{name}.weight" in new and getattr(layer, "out_features", 0) == 1:
            with deepspeed.zero.GatheredParameters(layer.weight, modifier_rank=0):  # for ZeRO-3
                layer.weight.data *= 0.01
