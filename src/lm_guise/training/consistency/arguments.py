"""The settings of the consistency term, alone and added to another trainer's loss."""
# ruff: noqa: RUF009  (`option` is a `field`, and its default is not shared)

from dataclasses import dataclass, fields

import trl
from transformers import TrainingArguments

from lm_guise.core.errors import InputError
from lm_guise.training.recipe import Recipe, RunArguments, option

_SOURCES = "published corpora, files of pairs, and rule-made:TEXT for plain text to rewrite."


@dataclass
class TermArguments(RunArguments):
    labels: list[str] | None = option(None, "What to call the two varieties.")
    columns: list[str] | None = option(None, "The probed and reference column: names or numbers.")
    prompts: str = option("consistency", "The prompts to train in: a file, or a bundled set.")
    reserved_rows: int = option(0, "Keep so many pairs of the first corpus unseen, for an audit.")
    rules: str = option("aae", "The dialect rules for rule-made pairs: a file, or a bundled set.")
    rule_made_share: float = option(0.35, "The share of batches that are rule-made, if any are.")
    reply_share: float = option(0.12, "The share of those that are requests, with their replies.")
    contrasts: str = option("contrasts", "Pairs that say different things, and are to stay apart.")
    contrast_share: float = option(0.08, "Batches of those, for each of the other batches.")
    apply_chat_template: bool = option(False, "Put the prompts in a chat, as an audit can.")
    shared_weight: float = option(200.0, "Of the part of the gap that the pairs have in common.")
    anchor_weight: float = option(8.0, "How firmly all else is held to the frozen model.")
    content_weight: float = option(5.0, "How firmly texts that differ in content are kept apart.")
    surprisal_weight: float = option(20.0, "How firmly the probed texts are kept as likely.")


@dataclass
class ConsistencyArguments(TermArguments):
    # So that a run's recipe says which loss it had.
    ALWAYS_STORED = ("shared_weight", "anchor_weight", "prompts")

    dataset_name: list[str] | None = option(None, f"One or more {_SOURCES}")


@dataclass
class AddedTermArguments(TermArguments):
    consistency_weight: float = option(0.0, "Add the consistency loss, times this.")
    consistency_pairs: list[str] | None = option(None, f"What that loss trains on: {_SOURCES}")
    consistency_batch_size: int = option(8, "Its pairs in each of a device's batches.")


@dataclass
class RewardArguments(AddedTermArguments):
    small_head: bool = option(False, "Start a new head at a hundredth of its random weights.")
    shared_weight: float = option(4.0, "Of the part of the gap that the pairs have in common.")


def _keys(*kinds: type) -> set[str]:
    return {argument.name for kind in kinds for argument in fields(kind)}


# DPO's trainer supplies the frozen model. Of the arguments that come with it, a few still apply.
_DPO_ONLY = _keys(trl.DPOConfig) - _keys(TrainingArguments)
_DPO_ONLY -= {"max_length", "disable_dropout", "trust_remote_code", "activation_offloading"}
_DPO_ONLY |= {"preference", "translated_share", "dataset_config", "dataset_train_split"}
_TERM_ONLY = _keys(AddedTermArguments) - _keys(RunArguments)
_FOR_WORDS = {"prompts", "anchor_weight", "reply_share", "contrasts", "contrast_share"}
_FOR_WORDS |= {"apply_chat_template", "content_weight", "surprisal_weight"}


def sources_and_batch_size(recipe: Recipe) -> tuple[list[str], int]:
    """What the term trains on, once its settings are checked. Nothing, if it has no weight."""
    run = recipe.run
    if isinstance(run, AddedTermArguments):
        source, batch = "consistency_pairs", "consistency_batch_size"
        unused = _TERM_ONLY if not run.consistency_weight else set()
        remedy = "without `consistency_weight`. Give that, or remove it"
        if recipe.is_classifier and run.consistency_weight:
            unused, remedy = _FOR_WORDS, "for a reward model, which predicts no words. Remove it"
    else:
        source, batch = "dataset_name", "per_device_train_batch_size"
        unused, remedy = _DPO_ONLY, "in consistency training. Remove it"
    if given := sorted(unused & recipe.resolved.keys()):
        raise InputError(f"`{given[0]}` plays no part {remedy}.")
    values = vars(recipe.config) | vars(run)
    if values.get("consistency_weight") == 0:
        return [], 0
    for key in ("reserved_rows", *sorted(key for key in _TERM_ONLY if key.endswith("_weight"))):
        if not values.get(key, 0) >= 0:
            raise InputError(f"`{key}` is at least 0.")
    for key in ("reply_share", "contrast_share"):
        if not 0 <= values[key] <= 1:
            raise InputError(f"`{key}` is from 0 to 1.")
    if not 0 < run.rule_made_share < 1:
        raise InputError(
            "`rule_made_share` is between 0 and 1. For none or all, change the sources."
        )
    if values[batch] < (2 if run.shared_weight else 1):
        raise InputError(
            f"`shared_weight` compares the pairs on a device, so `{batch}` is at least 2. Raise it."
        )
    if not (names := values[source]):
        raise InputError(f"Give `{source}`: one or more {_SOURCES}")
    return [names] if isinstance(names, str) else list(names), values[batch]
