"""From the command line to a finished folder."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist
from trl import get_peft_config

from lm_guise.core.errors import InputError, plain_errors
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.training import launch
from lm_guise.training.data import Data
from lm_guise.training.folder import Folder
from lm_guise.training.loading import find_start, load_start
from lm_guise.training.methods import METHODS, Method
from lm_guise.training.mixin import TreeTrainerMixin
from lm_guise.training.monitor import Monitor
from lm_guise.training.recipe import Recipe, parse

logger = logging.getLogger(__name__)


def main(name: str) -> None:
    status = plain_errors(lambda: train(name, sys.argv[1:]), quiet=not launch.is_main_process())
    if dist.is_initialized():
        dist.destroy_process_group()
    raise SystemExit(status)


def train(name: str, argv: Sequence[str]) -> TreeTrainerMixin | None:
    """Returns the trainer, or None if there was nothing left to train."""
    method = METHODS[name]
    draft = parse(name, (method.arguments, method.config), argv)
    if draft.values["deepspeed"]:
        launch.join(on_cpu=draft.values["use_cpu"])
    recipe = draft.build()
    start = find_start(recipe, classifier=method.is_classifier)
    data = method.load(recipe, start)
    logger.info("%s", data.tally)
    monitor = Monitor(recipe.run, start) if recipe.run.probe_steps else None
    if monitor and method.is_classifier:
        raise InputError("A reward model predicts no words to probe. Drop `probe_steps`.")
    models = {"starting weights": start} | method.other_models(recipe)
    folder, trainer = Folder.of(recipe, data, models), None
    if folder.run["finished"]:
        logger.info("%s holds this run, finished.", folder.path)
    else:
        extras = method.trainer_options(recipe)
        checkpoint, complete = folder.latest()
        if not complete:  # first, so that weights which are refused leave no folder behind
            extras["model"] = load_start(recipe, start, classifier=method.is_classifier)
        _on_main_process(recipe, lambda: folder.begin(data))
        if not complete:
            trainer = _trainer(method, recipe, data, start, monitor=monitor, **extras)
            with launch.no_pickled_code() if recipe.config.deepspeed else nullcontext():
                logger.info("Resuming from %s." if checkpoint else "%s", checkpoint or "Starting.")
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            logger.info("Trained by %s.", _engine(trainer))
        _on_main_process(recipe, lambda: folder.finish(best=recipe.config.load_best_model_at_end))
        if trainer and recipe.config.push_to_hub:
            trainer.push_to_hub()
    logger.info("To evaluate it:\n%s", method.commands(recipe, Checkpoint.find(str(folder.path))))
    return trainer


def _on_main_process(recipe: Recipe, action: Callable[[], None]) -> None:
    state = recipe.config.distributed_state
    state.wait_for_everyone()
    if state.is_main_process:
        action()
    state.wait_for_everyone()


def _trainer(
    method: Method, recipe: Recipe, data: Data, start: Checkpoint, **extras: Any
) -> TreeTrainerMixin:
    return method.trainer(
        args=recipe.config,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        processing_class=start.tokenizer,
        peft_config=None if start.base else get_peft_config(recipe.model),
        depth=data.depth + method.generated_tokens(recipe),
        **data.trainer_options,
        **extras,
    )


def _engine(trainer: TreeTrainerMixin) -> str:
    engine, ranks = trainer.model_wrapped, trainer.args.world_size
    if not trainer.is_deepspeed_enabled:
        return f"{ranks} ranks, without DeepSpeed"
    return (
        f"{type(engine).__name__} at ZeRO stage {engine.zero_optimization_stage()}, {ranks} ranks"
    )
