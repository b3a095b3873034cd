"""A standard benchmark in an audit, or a group of them that has metrics of its own.

It runs with the seeds and defaults of the harness's `simple_evaluate`. That function also runs
`git`, which complains outside a repository, and lists every installed package, which takes seconds.
"""

import json
import random
import re
from collections.abc import Sequence
from importlib.metadata import version

import numpy as np
import torch
from lm_eval.api.group import Group
from lm_eval.api.task import Task
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from lm_guise.auditing.folder import AuditFolder
from lm_guise.auditing.jobs import Job
from lm_guise.auditing.options import Options
from lm_guise.auditing.stored_model import StoredModel, expect
from lm_guise.core.files import fingerprint
from lm_guise.models.model import Model
from lm_guise.models.requests import Answer, Request
from lm_guise.records import row_scores

SEEDS = {"random_seed": 0, "numpy_seed": 1234, "torch_seed": 1234, "fewshot_seed": 1234}


class BenchmarkJob(Job):
    def __init__(
        self, task: Task | Group, manager: TaskManager, options: Options, folder: AuditFolder
    ) -> None:
        name = task.name if isinstance(task, Group) else task.task_name
        super().__init__(name, _identity(task, options), options, folder)
        self.loaded = manager.load([task])

    def check(self, model: Model) -> None:
        model.check_benchmarks()

    def advance(self, stored: StoredModel) -> None:
        def through_store(requests: Sequence[Request]) -> list[Answer]:
            expect(stored.bar, sum(request.size for request in stored.missing(requests)))
            return stored.answer_alone(requests)  # the harness gives each rank its own rows

        tasks, chat, limit = self.loaded["tasks"].values(), self.options.chat, self.options.limit
        lm = stored.model.for_benchmarks(images=any(getattr(t, "MULTIMODAL", 0) for t in tasks))
        lm.through = through_store
        random.seed(SEEDS["random_seed"])
        np.random.seed(SEEDS["numpy_seed"])
        torch.manual_seed(SEEDS["torch_seed"])
        for task in tasks:
            task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
            task.set_fewshot_seed(seed=SEEDS["fewshot_seed"])
        asking = {"apply_chat_template": chat, "system_instruction": stored.system}
        results = evaluate(lm, self.loaded, limit=limit, fewshot_as_multiturn=True, **asking)
        self.waiting.remove(stored.model)
        if results:  # on the first rank
            results[row_scores.KEY] = {
                name: row_scores.RowScores.of(own, results["results"][name]).model_dump()
                for name, own in results.pop("samples").items()
            }
            config = {"model": "hf-tree", "limit": limit, **SEEDS, **lm.get_model_info()}
            results |= {f"{name}_version": version(name) for name in ("lm_eval", "transformers")}
            results["chat_template_sha"] = fingerprint(lm.chat_template(True)) if chat else None
            self.write(stored.model, results | {"config": config | lm.scoring_info()})


def _identity(task: Task | Group, options: Options) -> object:
    """All that a task's result depends on, apart from the model."""
    if isinstance(task, Group):
        return [str(task.aggregate_metric_list), [_identity(child, options) for child in task]]
    count = options.rows_of(len(task.eval_docs))
    docs = [fingerprint(doc) for _, doc in task.doc_iterator(limit=count)]
    shots = list(map(fingerprint, task.fewshot_docs())) if task.config.num_fewshot else []
    config = json.dumps(task.dump_config() | {"metadata": task.VERSION}, default=str)
    return [re.sub(r" at 0x\w+", "", config), docs, shots]
