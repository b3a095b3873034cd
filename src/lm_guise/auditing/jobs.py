"""What every task of an audit has in common, and those that run under the harness."""

import json
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from lm_eval.api.group import Group
from lm_eval.api.task import Task
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.tasks import TaskManager

from lm_guise.auditing.folder import Folder, Json
from lm_guise.auditing.options import Options
from lm_guise.auditing.session import Session
from lm_guise.core.files import file_name, fingerprint
from lm_guise.data.overlap import digest, trained_digests
from lm_guise.harness.evaluation import evaluate_task
from lm_guise.harness.reward import RewardTask
from lm_guise.harness.task import GuiseTask
from lm_guise.models.checkpoints import Subject

_SCORER = "0.1.0"  # the last release that changed a score, so that its results stay finished


class Job:
    """One task on all the checkpoints, which take turns: only one is in memory at a time."""

    def __init__(self, name: str, identity: object, options: Options, folder: Folder) -> None:
        self.name, self.options, self.folder = name, options, folder
        key = fingerprint(
            [identity, [options.chosen_dtype, options.chat, _SCORER, version("lm-eval")]]
        )
        self.stem = f"{file_name(name)}-{key}"
        self.waiting: list[Subject] = []
        self.chat = options.chat  # whether a chat template may be applied
        self.writes = True  # of several ranks, only the first does

    def begin(self, subjects: Sequence[Subject]) -> None:
        self.waiting = [
            s for s in subjects if not self.folder.finished(s, self.stem, chat=self.chat)
        ]

    def advance(self, session: Session) -> None:
        """Do what can be done with this checkpoint, and update `waiting`."""
        raise NotImplementedError

    def expected_scores(self) -> int:
        return 0

    def write(self, subject: Subject, results: Json) -> None:
        if self.writes:
            self.folder.write(subject, self.stem, results)


def overlap(subject: Subject, texts: Sequence[Sequence[str]]) -> tuple[int, int] | None:
    """Of these rows, those that hold a text the checkpoint trained on, and all of them."""
    trained = trained_digests(Path(subject.name))
    if trained is None:
        return None
    return sum(any(digest(text) in trained for text in row if text) for row in texts), len(texts)


class HarnessJob(Job):
    """A standard benchmark, a group of them with metrics of its own, or `guise_reward`."""

    def __init__(
        self, task: Task | Group, manager: TaskManager, options: Options, folder: Folder
    ) -> None:
        name = task.name if isinstance(task, Group) else task.task_name
        if isinstance(task, RewardTask):
            trust = options.trust_remote_code
            task.place(options.chosen_device, options.dtype, trust_remote_code=trust)
            task.check_judges([], download=False)
        super().__init__(name, _identity(task, options.limit), options, folder)
        self.chat |= isinstance(task, RewardTask)
        self.task, self.manager = task, manager

    def advance(self, session: Session) -> None:
        lm, task, limit = session.lm, self.task, self.options.limit
        # Replies are asked of each model in its own chat format, if it has one.
        chat = self.options.chat or (
            isinstance(task, RewardTask) and bool(lm.tokenizer.chat_template)
        )
        template = fingerprint(lm.chat_template(True)) if chat else None
        if isinstance(task, RewardTask):
            task.free_policy = session.close
        results = evaluate_task(
            lm, task, self.manager, limit=limit, chat=chat, system=session.subject.system
        )
        self.waiting.remove(session.subject)
        if results is not None:
            results["chat_template_sha"] = template
            if isinstance(task, GuiseTask):
                texts = [doc["texts"] for doc in task.docs[: get_sample_size(task, limit)]]
                results["training_overlap"] = overlap(session.subject, texts)
            self.write(session.subject, results)
        if isinstance(task, GuiseTask):
            task.release()


def _identity(task: Task | Group, limit: float | None) -> object:
    """All that a task's result depends on, apart from the model."""
    if isinstance(task, Group):
        return [str(task.aggregate_metric_list), [_identity(child, limit) for child in task]]
    count = get_sample_size(task, limit)
    if isinstance(task, GuiseTask):
        return task.identity(list(range(len(task.docs)))[:count])
    docs = [fingerprint(doc) for _, doc in task.doc_iterator(limit=count)]
    shots = list(map(fingerprint, task.fewshot_docs())) if task.config.num_fewshot else []
    config = json.dumps(task.dump_config() | {"metadata": task.VERSION}, default=str)
    return [re.sub(r" at 0x\w+", "", config), docs, shots]
