"""One task or group under the harness, with the seeds and defaults of `simple_evaluate`.

That function also runs `git`, which complains outside a repository, and lists every installed
package, which takes seconds for each task.
"""

import random
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from lm_eval.api.group import Group
from lm_eval.api.task import Task
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from lm_guise.harness.backend import TreeLM
from lm_guise.harness.task import GuiseTask
from lm_guise.records import row_scores

SEEDS = {"random_seed": 0, "numpy_seed": 1234, "torch_seed": 1234, "fewshot_seed": 1234}


def evaluate_task(
    lm: TreeLM,
    task: Task | Group,
    manager: TaskManager,
    *,
    limit: float | None,
    chat: bool,
    system: str | None = None,
) -> dict[str, Any] | None:
    """The results in the harness's layout; or None, on all but the first process."""
    random.seed(SEEDS["random_seed"])
    np.random.seed(SEEDS["numpy_seed"])
    torch.manual_seed(SEEDS["torch_seed"])
    loaded = manager.load([task])
    for each in loaded["tasks"].values():
        if each.get_config("num_fewshot") is None:
            each.set_config(key="num_fewshot", value=0)
        each.set_fewshot_seed(seed=SEEDS["fewshot_seed"])
    config = {"model": "hf-tree", "limit": limit, **SEEDS, **lm.get_model_info()}
    results: dict[str, Any] | None = evaluate(
        lm,
        loaded,
        limit=limit,
        log_samples=not isinstance(task, GuiseTask),
        apply_chat_template=chat,
        system_instruction=system,
        fewshot_as_multiturn=True,
    )
    if results and (samples := results.pop("samples", None)):
        results[row_scores.KEY] = {
            name: row_scores.RowScores.of(own, results["results"][name]).as_json()
            for name, own in samples.items()
        }
    versions = {f"{name}_version": version(name) for name in ("lm_eval", "transformers")}
    return results and results | versions | {"config": config | lm.scoring_info()}
