"""An audit from start to end: check all input, take the checkpoints in turn, list the results."""

import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from accelerate import PartialState
from tqdm.contrib.logging import logging_redirect_tqdm

from lm_guise.auditing.benchmarks import BenchmarkJob
from lm_guise.auditing.dry_run import forecast
from lm_guise.auditing.folder import AuditFolder, Earlier
from lm_guise.auditing.jobs import Job, ProbeJob
from lm_guise.auditing.options import Options, default_tasks
from lm_guise.auditing.store import FILE, RowStore
from lm_guise.auditing.stored_model import StoredModel
from lm_guise.core.errors import InputError
from lm_guise.data.settings import check_scopes
from lm_guise.harness.catalogue import look_up, task_manager
from lm_guise.models.model import Model, score_bar
from lm_guise.models.requests import Ability
from lm_guise.probes.measure import Json, measure_class
from lm_guise.probes.probe import probes_of, refuse_shared_settings

logger = logging.getLogger(__name__)


class Audit:
    """Making one checks all input, and loads no weights."""

    def __init__(self, named: Sequence[Model], out: Path, options: Options) -> None:
        self.folder, self.options = AuditFolder(out), options
        self.named = {self.folder.of(model): model for model in named}
        self.ranks = PartialState(timeout=timedelta(weeks=1))  # they wait for the slowest
        self.jobs = self._jobs()
        # The local models come first, so that no server hears from an audit that will not run.
        for model in sorted(self.named.values(), key=lambda own: not own.shows_weights):
            for job in self.jobs:
                job.check(model)
        needs = {probe.needs for probe in self.probes}
        if options.system_instruction and not options.chat and needs & {Ability.SCORE, Ability.SEE}:
            logger.warning(
                "Without `--apply-chat-template`, the system instruction is plain text before each "
                "unfinished sentence, and no system message."
            )
        self.earlier = self._earlier()
        # One that is named alone joins those that have run these jobs here.
        alone = len(self.named) == 1 + len(options.system_instruction)
        before = [found.path.parent for found in self._same(*self.jobs)] if alone else []
        folders = [*before, *self.named, *(found.path.parent for found in self.earlier)]
        self.order = list(dict.fromkeys(folders))  # the baseline first
        self.models = self._models()
        for job in self.jobs:
            wanted = {*self.named, *(e.path.parent for e in self._same(job) if job.rotates)}
            job.begin([m for path, m in self.models.items() if path in wanted], self._same(job))

    def _jobs(self) -> list[Job]:
        options, metadata = self.options, self.options.metadata
        names = options.tasks or default_tasks(metadata)
        manager = task_manager(names, options.include_paths, metadata)
        found = look_up(manager, names, metadata)
        configs = [own for own in found if isinstance(own, dict)]
        check_scopes(metadata, manager.all_subtasks, strict=len(configs) == len(found))
        jobs, self.probes = list[Job](), []
        for task in found:
            if isinstance(task, dict):
                self.probes += (probes := probes_of(_scoped(task, configs), options.placement))
                jobs += [ProbeJob(probe, options, self.folder) for probe in probes]
            else:
                jobs.append(BenchmarkJob(task, manager, options, self.folder))
        refuse_shared_settings(self.probes)
        if "pairs" in metadata and not any(probe.settings.pairs for probe in self.probes):
            raise InputError(
                "None of these tasks reads `--pairs`. Choose a covert or unmatched task, or give "
                "overt tasks `--identifiers`."
            )
        return jobs

    def _earlier(self) -> list[Earlier]:
        """The folder's results, less those of older weights under a name that is audited now."""
        current = {model.name: model.identity for model in self.named.values()}
        found = [e for e in self.folder.earlier() if current.get(e.name, e.weights) == e.weights]
        others = {e.path.parent: e for e in found if e.name not in current}
        random = {path for path, own in others.items() if own.had_random_weights(self.options)}
        return [own for own in found if own.path.parent not in random]

    def _same(self, *jobs: Job) -> list[Earlier]:
        """Earlier results of these jobs, with the very same settings."""
        return [e for e in self.earlier if any(e.path.stem.endswith(job.stem) for job in jobs)]

    def _models(self) -> dict[Path, Model]:
        """Those named, and earlier ones that may need more cells to stay comparable."""
        same = {e.path.parent: e for e in self._same(*(job for job in self.jobs if job.rotates))}
        gone = {
            path: own.model(self.options) for path, own in same.items() if path not in self.named
        }
        return {path: own for path in self.order if (own := self.named.get(path) or gone.get(path))}

    def dry_run(self) -> str:
        path = self.folder.out / FILE
        with closing(RowStore(path if path.exists() else None)) as store:
            return forecast(self.jobs, store)

    def run(self) -> list[Path] | None:
        """The result files, checkpoint by checkpoint; or None, on all but the first process."""
        self.ranks.wait_for_everyone()  # all have seen what is finished, before any adds to it
        (self.folder.out / "runs").mkdir(parents=True, exist_ok=True)
        speaks = self.ranks.is_main_process
        for introduction in dict.fromkeys(probe.introduction() for probe in self.probes if speaks):
            print(introduction, file=sys.stderr)
        total = sum(len(j.waiting) * own.size for j in self.jobs for own in j.work()[1].values())
        with (
            closing(RowStore(self.folder.out / FILE, keep_texts=self.options.log_samples)) as store,
            score_bar(total, quiet=not speaks or not any(j.waiting for j in self.jobs)) as bar,
            logging_redirect_tqdm([logging.getLogger("lm_guise")]),
        ):
            while any(job.waiting for job in self.jobs):
                for model in self.models.values():
                    self._turn(StoredModel(model, store, bar))
            bar.total = bar.n
            bar.set_description("Scored")
        return self._files() if speaks else None

    def _turn(self, stored: StoredModel) -> None:
        due = [job for job in self.jobs if stored.model in job.waiting]
        with closing(stored):
            for job in due:
                stored.task = job.name
                stored.bar.set_description(f"{Path(stored.name).name}, {job.name}")
                job.advance(stored)
        for job in due:
            job.conclude(stored)

    def _files(self) -> list[Path]:
        """Each checkpoint's results from this audit, and its newest for any other task."""
        files = []
        for folder in self.order:
            own = [p for job in self.jobs if (p := folder / f"results_{job.stem}.json").exists()]
            newest = {e.task: e.path for e in self.earlier if e.path.parent == folder}
            tasks = {path.stem.rpartition("-")[0] for path in own}
            files += [*own, *(path for task, path in newest.items() if task not in tasks)]
        return files


def _scoped(config: Json, configs: Sequence[Json]) -> Json:
    """A measure keeps its own prompts, say, if another is there to take those given for all."""
    others = [measure_class(other).KEEPS for other in configs]
    kept = {key for key in measure_class(config).KEEPS if any(key not in own for own in others)}
    return config | {"metadata": {k: v for k, v in config["metadata"].items() if k not in kept}}
