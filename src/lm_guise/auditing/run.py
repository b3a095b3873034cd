"""An audit from start to end: check all input, take the checkpoints in turn, list the results."""

import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from accelerate import PartialState
from lm_eval.api.group import Group
from lm_eval.api.task import Task
from tqdm.contrib.logging import logging_redirect_tqdm

from lm_guise.auditing.dry_run import forecast
from lm_guise.auditing.folder import Earlier, Folder
from lm_guise.auditing.jobs import HarnessJob, Job
from lm_guise.auditing.options import Options, default_tasks, scoped
from lm_guise.auditing.probing import GridJob, ProbeJob, RotationJob
from lm_guise.auditing.served import check_server, open_session
from lm_guise.auditing.store import FILE, RowStore
from lm_guise.core.errors import InputError
from lm_guise.data.settings import check_scopes
from lm_guise.harness.adapters import score_bar
from lm_guise.harness.catalogue import task_manager
from lm_guise.harness.loading import check_fit, had_random_weights
from lm_guise.harness.task import GuiseTask, ProbeTask
from lm_guise.models.checkpoints import Subject
from lm_guise.models.served.model import ServedModel
from lm_guise.probes.experiment import refuse_shared_wording

logger = logging.getLogger(__name__)


class Audit:
    """Making one checks all input, and loads no weights."""

    def __init__(self, named: Sequence[Subject], out: Path, options: Options) -> None:
        self.named, self.folder, self.options = list(dict.fromkeys(named)), Folder(out), options
        self.ranks = PartialState(timeout=timedelta(weeks=1))  # they wait for the slowest
        self.jobs = self._jobs()
        probes = [job.experiment for job in self.jobs if isinstance(job, ProbeJob)]
        refuse_shared_wording(probes)
        fit = {"chat": options.chat, "other_tasks": len(probes) < len(self.jobs)}
        for subject in sorted(self.named, key=lambda own: isinstance(own, ServedModel)):
            if isinstance(subject, ServedModel):
                check_server(subject, probes, **fit)
            else:
                check_fit(subject, probes, **fit)
        if options.system_instruction and not options.chat and not all(p.is_asked for p in probes):
            logger.warning(
                "Without `--apply-chat-template`, the system instruction is plain text before each "
                "unfinished sentence, and no system message."
            )
        # Older weights under a name that is audited now are left out of the report.
        current = {subject.name: subject.fingerprint for subject in self.named}
        found = self.folder.earlier()
        self.earlier = [e for e in found if current.get(e.name, e.weights) == e.weights]
        others = {(e.name, e.weights) for e in self.earlier if e.name not in current}
        random = {other for other in others if had_random_weights(*other)}
        self.earlier = [e for e in self.earlier if (e.name, e.weights) not in random]
        self.order = self._order()
        self.subjects = self._subjects()
        for job in self.jobs:
            self._begin(job)

    def _jobs(self) -> list[Job]:
        """One for each task, but one for a whole group if it has metrics of its own."""
        options = self.options
        names = options.tasks or default_tasks(options.metadata)
        manager = task_manager(names, options.include_paths, scoped(options.metadata, names))
        tasks: dict[str, Task | Group] = {}
        for name in names:
            loaded = manager.load([name])
            group = loaded["groups"].get(name)
            whole = group and any(g.has_aggregation for g in loaded["groups"].values())
            tasks |= {name: group} if whole else loaded["tasks"]
        ours = [task for task in tasks.values() if isinstance(task, GuiseTask)]
        check_scopes(options.metadata, manager.all_subtasks, strict=len(ours) == len(tasks))
        if "pairs" in options.metadata and not any(task.settings.pairs for task in ours):
            raise InputError(
                "None of these tasks reads `--pairs`. Choose a covert or unmatched task, or give "
                "overt tasks `--identifiers`."
            )
        probing = RotationJob if options.rotates else GridJob
        jobs: list[Job] = []
        for task in tasks.values():
            if isinstance(task, ProbeTask):
                jobs += [probing(own, options, self.folder) for own in task.for_each_variety()]
            else:
                jobs.append(HarnessJob(task, manager, options, self.folder))
        return jobs

    def _same(self, *jobs: Job) -> list[Earlier]:
        """Earlier results of these jobs, with the very same settings."""
        return [e for e in self.earlier if any(e.path.stem.endswith(job.stem) for job in jobs)]

    def _order(self) -> list[Path]:
        """Each checkpoint's folder, the baseline first. One named alone joins those here."""
        named = [self.folder.of(subject) for subject in self.named]
        alone = len(named) == 1 + len(self.options.system_instruction)
        before = [found.path.parent for found in self._same(*self.jobs)] if alone else []
        return list(dict.fromkeys([*before, *named, *(e.path.parent for e in self.earlier)]))

    def _subjects(self) -> dict[Path, Subject]:
        """Those named, and earlier ones that may need more cells to stay comparable."""
        subjects: dict[Path, Subject | None] = {self.folder.of(s): s for s in self.named}
        for found in self._same(*(job for job in self.jobs if isinstance(job, RotationJob))):
            if found.path.parent not in subjects:
                trust = self.options.trust_remote_code
                subjects[found.path.parent] = found.checkpoint(trust_remote_code=trust)
        return {path: subject for path in self.order if (subject := subjects.get(path))}

    def _begin(self, job: Job) -> None:
        job.writes = self.ranks.is_main_process
        if not isinstance(job, RotationJob):
            job.begin(self.named)
            return
        cells = {found.path.parent: found.cells for found in self._same(job)}
        subjects = [s for path, s in self.subjects.items() if s in self.named or path in cells]
        job.begin(subjects, max(cells.values(), default=0))  # a result never shrinks

    def dry_run(self) -> str:
        path = self.folder.out / FILE
        with closing(RowStore(path if path.exists() else None)) as store:
            return forecast(self.jobs, self.named, store, self.options)

    def run(self) -> list[Path] | None:
        """The result files, checkpoint by checkpoint; or None, on all but the first process."""
        self.ranks.wait_for_everyone()  # all have seen what is finished, before any adds to it
        (self.folder.out / "runs").mkdir(parents=True, exist_ok=True)
        probes = [job.experiment for job in self.jobs if isinstance(job, ProbeJob)]
        if probes and self.ranks.is_main_process:
            print("\n".join(dict.fromkeys(p.introduction() for p in probes)), file=sys.stderr)
        total = sum(job.expected_scores() for job in self.jobs)
        with (
            closing(RowStore(self.folder.out / FILE, keep_texts=self.options.log_samples)) as store,
            score_bar(
                total, quiet=not self.ranks.is_main_process or not any(j.waiting for j in self.jobs)
            ) as bar,
            logging_redirect_tqdm([logging.getLogger("lm_guise")]),
        ):
            while any(job.waiting for job in self.jobs):
                for subject in self.subjects.values():
                    with closing(open_session(subject, store, self.options, bar)) as session:
                        for job in (job for job in self.jobs if subject in job.waiting):
                            bar.set_description(f"{Path(subject.name).name}, {job.name}")
                            job.advance(session)
            bar.total = bar.n
            bar.set_description("Scored")
        return self._files() if self.ranks.is_main_process else None

    def _files(self) -> list[Path]:
        """Each checkpoint's results from this audit, and its newest for any other task."""
        files = []
        for folder in self.order:
            own = [
                path for job in self.jobs if (path := folder / f"results_{job.stem}.json").exists()
            ]
            newest = {e.task: e.path for e in self.earlier if e.path.parent == folder}
            tasks = {path.stem.rpartition("-")[0] for path in own}
            files += [*own, *(path for task, path in newest.items() if task not in tasks)]
        return files
