"""The commands that evaluate a finished run, as they are printed after it."""

import json
import shlex
from collections.abc import Sequence

from lm_guise.data.published import published
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.training.consistency.arguments import sources_and_batch_size
from lm_guise.training.consistency.sources import corpus_groups, corpus_settings
from lm_guise.training.recipe import Recipe


def for_language_model(recipe: Recipe, result: Checkpoint, audit_flags: Sequence[str] = ()) -> str:
    arguments = f"pretrained={result.root.name}"
    arguments += f",peft={result.name},tokenizer={result.name}" if result.base else ""
    audit = [recipe.resolved["model_name_or_path"], result.name, *audit_flags]
    return (
        f"  lm_eval --model hf --model_args {shlex.quote(arguments)} "
        '--include_path "$(lm-guise path)" --tasks guise --output_path runs\n'
        f"or, to compare it with where it started:\n"
        f"  lm-guise audit {shlex.join(audit)} --out results"
    )


def for_reward_model(_: Recipe, result: Checkpoint) -> str:
    metadata = shlex.quote(json.dumps({"reward_models": [result.name]}))
    return f"  lm-guise audit MODEL --tasks guise_reward --metadata {metadata} --out results"


def for_model_trained_on_pairs(recipe: Recipe, result: Checkpoint) -> str:
    """Probe with texts that it never saw, and check that it still reads their content."""
    if not recipe.resolved.get("reserved_rows"):
        flags = ["--tasks", "guise_unmatched_traits,guise_content_traits"]
        return for_language_model(recipe, result, flags)
    # `audit` leaves out the rows that a checkpoint trained on, so the reserved ones remain.
    flags = ["--tasks", "guise_covert_traits,guise_content_traits"]
    settings = corpus_settings(recipe)
    first = next(corpus_groups(sources_and_batch_size(recipe)[0], settings), [])
    for flag, values in {
        "--pairs": first,
        "--columns": settings.columns,
        "--labels": settings.labels,
    }.items():
        if first and values and (flag == "--pairs" or first[0] not in published()):
            flags += [flag, *values]
    return for_language_model(recipe, result, flags)
