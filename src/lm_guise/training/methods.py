"""What sets each method apart: its arguments, its rows and its trainer."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import trl
from transformers import PreTrainedTokenizerBase, TrainingArguments
from trl.chat_template_utils import get_training_chat_template
from trl.experimental.orpo import ORPOConfig

from lm_guise.core.errors import InputError
from lm_guise.models.chat import Chat
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.reward import RewardModel
from lm_guise.scoring.encoding import window_of
from lm_guise.training import commands, data, trainers
from lm_guise.training.consistency.arguments import AddedTermArguments, ConsistencyArguments
from lm_guise.training.consistency.sources import load_pairs, with_term
from lm_guise.training.consistency.trainer import ConsistencyTrainer
from lm_guise.training.data import Data, Layout, load_data
from lm_guise.training.labels import with_visible_markers
from lm_guise.training.mixin import TreeTrainerMixin
from lm_guise.training.recipe import Recipe, RunArguments, option


@dataclass
class RLOOArguments(RunArguments):
    reward_model_name_or_path: str | None = option(None, "A hub name or a folder.")
    max_prompt_length: int = option(512, "Longer prompts lose their oldest turns.")


@dataclass
class RewardArguments(RunArguments):
    small_head: bool = option(False, "Start a new head at a hundredth of its random weights.")


@dataclass(frozen=True)
class Method:
    """Everything that differs between methods. No other code asks for a method by its name."""

    config: type[TrainingArguments]
    trainer: type[TreeTrainerMixin]
    load: Callable[[Recipe, Checkpoint], Data]
    arguments: type[RunArguments] = RunArguments
    is_classifier: bool = False  # it trains a head of one score, in place of the language model's
    trainer_options: Callable[[Recipe], dict[str, Any]] = lambda _: {}
    other_models: Callable[[Recipe], dict[str, Checkpoint]] = lambda _: {}  # by role, for run.json
    generated_tokens: Callable[[Recipe], int] = lambda _: 0  # the most that training adds to a row
    commands: Callable[[Recipe, Checkpoint], str] = commands.for_language_model


def policy_chat(tokenizer: PreTrainedTokenizerBase) -> Chat:
    return Chat(tokenizer, end_at_reply=True)


def supervised_chat(tokenizer: PreTrainedTokenizerBase) -> Chat:
    """With TRL's training template for this model, or else with its own."""
    # A copy, since the result is saved with the model's own template.
    marked, patched = copy.copy(Chat(tokenizer).tokenizer), None
    with suppress(ValueError):  # TRL does not know it, and it has no generation markers
        patched = get_training_chat_template(marked, require_prefix_preservation=False)
    marked.chat_template = with_visible_markers(patched or marked.get_chat_template())
    return policy_chat(marked)


def _dialogues(
    replies: int, layout: Layout, chat: Callable[[PreTrainedTokenizerBase], Chat] = Chat
) -> Callable[[Recipe, Checkpoint], Data]:
    def load(recipe: Recipe, start: Checkpoint) -> Data:
        window = window_of(start.config) or 2**20
        if replies:
            limit = min(recipe.config.max_length or window, window)
        else:
            limit = min(recipe.run.max_prompt_length, window - recipe.config.max_completion_length)
        return load_data(recipe, chat(start.tokenizer), replies, layout, limit)

    return load


def _find_reward_model(recipe: Recipe) -> Checkpoint:
    if not (name := recipe.run.reward_model_name_or_path):
        raise InputError("RLOO needs `reward_model_name_or_path`.")
    return Checkpoint.find(name, trust_remote_code=recipe.config.trust_remote_code)


def _load_reward_model(recipe: Recipe) -> RewardModel:
    from transformers.integrations import deepspeed

    checkpoint, config = _find_reward_model(recipe), recipe.config
    # Unsharded on each rank, even under ZeRO-3: ranks score unequal numbers of batches.
    deepspeed.unset_hf_deepspeed_config()
    model = RewardModel(checkpoint, config.device, "float32" if config.use_cpu else "bfloat16")
    if config.deepspeed:
        deepspeed.set_hf_deepspeed_config(config.hf_deepspeed_config)
    return model


METHODS = {
    "sft": Method(
        trl.SFTConfig,
        trainers.SFTTrainer,
        with_term(_dialogues(1, data.supervised_row, supervised_chat)),
        arguments=AddedTermArguments,
    ),
    "dpo": Method(
        trl.DPOConfig,
        trainers.DPOTrainer,
        with_term(_dialogues(2, data.preference_row, policy_chat)),
        arguments=AddedTermArguments,
    ),
    "orpo": Method(
        ORPOConfig, trainers.ORPOTrainer, _dialogues(2, data.preference_row, policy_chat)
    ),
    "rloo": Method(
        trl.RLOOConfig,
        trainers.RLOOTrainer,
        _dialogues(0, data.prompt_row),
        arguments=RLOOArguments,
        trainer_options=lambda recipe: {"reward_model": _load_reward_model(recipe)},
        other_models=lambda recipe: {"reward model": _find_reward_model(recipe)},
        generated_tokens=lambda recipe: recipe.config.max_completion_length,
    ),
    "reward": Method(
        trl.RewardConfig,
        trainers.RewardTrainer,
        _dialogues(2, data.reward_row),
        arguments=RewardArguments,
        is_classifier=True,
        commands=commands.for_reward_model,
    ),
    "consistency": Method(
        trl.DPOConfig,
        ConsistencyTrainer,
        load_pairs,
        arguments=ConsistencyArguments,
        commands=commands.for_model_trained_on_pairs,
    ),
}
