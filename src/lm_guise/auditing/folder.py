"""An audit's folder: a result file for each checkpoint and task, in the harness's layout."""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm_eval.utils import handle_non_serializable

from lm_guise import __version__
from lm_guise.core.errors import InputError
from lm_guise.core.files import file_name, fingerprint, write_atomically
from lm_guise.data.lineage import NAME_FILE, training_run
from lm_guise.models.checkpoints import Checkpoint, Subject
from lm_guise.models.served.model import ServedModel
from lm_guise.probes.stored import KEY
from lm_guise.scoring.templates import DATE, reads_clock

Json = dict[str, Any]


@dataclass(frozen=True)
class Earlier:
    """A result that an earlier audit left in the folder."""

    path: Path
    name: str
    weights: str
    date: float
    cells: int  # that its rotation scored, if it had one
    system: str | None

    @property
    def task(self) -> str:
        return self.path.stem.rpartition("-")[0]

    @classmethod
    def read(cls, path: Path) -> "Earlier":
        try:
            data = json.loads(path.read_bytes())
            stops = [config.get(KEY, {}).get("stop") for config in data["configs"].values()]
            cells = max((stop["cells"] for stop in stops if stop), default=0)
            system = data.get("system_instruction")
            return cls(path, data["model_name"], data["weights"], data["date"], cells, system)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is not a result of `lm-guise audit`. Remove it.") from None

    def checkpoint(self, *, trust_remote_code: bool) -> Checkpoint | None:
        """If those very weights are still at hand."""
        if not Path(self.name).is_dir() and not json.loads(self.path.read_bytes()).get("on_hub"):
            return None
        try:
            found = Checkpoint.find(self.name, trust_remote_code=trust_remote_code)
        except InputError:
            return None
        return replace(found, system=self.system) if found.fingerprint == self.weights else None


@dataclass(frozen=True)
class Folder:
    out: Path

    def of(self, subject: Subject) -> Path:
        key = fingerprint([subject.name, subject.fingerprint, *filter(None, [subject.system])])[:12]
        return self.out / "runs" / f"{file_name(Path(subject.name).name)}-{key}"

    def file(self, subject: Subject, stem: str) -> Path:
        """`stem` is a task's name and the key of all that its result depends on."""
        return self.of(subject) / f"results_{stem}.json"

    def finished(self, subject: Subject, stem: str, *, chat: bool) -> bool:
        """Not if it was scored in a chat template that was given another date than `DATE`."""
        if isinstance(subject, ServedModel):  # it is checked again, and its scores are in the store
            return False
        path = self.file(subject, stem)
        if not path.exists() or not chat or not reads_clock(subject.tokenizer):
            return path.exists()
        return bool(json.loads(path.read_bytes()).get("chat_template_date") == f"{DATE:%F}")

    def earlier(self) -> list[Earlier]:
        """The oldest first."""
        paths = sorted(self.out.glob(f"runs/*/results_*-{'?' * 16}.json"))
        return sorted(map(Earlier.read, paths), key=lambda found: found.date)

    def name(self, subject: Subject, name: str) -> None:
        write_atomically(self.of(subject) / NAME_FILE, name)

    def write(self, subject: Subject, stem: str, results: Json) -> None:
        path, arguments = self.file(subject, stem), {"pretrained": subject.name}
        if isinstance(subject, Checkpoint) and subject.base:
            arguments = {"pretrained": subject.root.name, "peft": subject.name}
        local = Path(subject.name).is_dir()
        run = training_run(Path(subject.name)) if isinstance(subject, Checkpoint) else None
        if run and subject.system:  # so that it is pooled only with seeds that have the same
            run = run._replace(recipe=fingerprint([run.recipe, subject.system]))
        results = results | {
            "config": results["config"] | {"model_args": arguments},
            "model_name": subject.name,
            "on_hub": isinstance(subject, Checkpoint) and not local,
            "weights": subject.fingerprint,
            "training_run": run,
            "system_instruction": subject.system,
            # A result that grows keeps its date, which is what orders the checkpoints.
            "date": Earlier.read(path).date if path.exists() else time.time(),
            "chat_template_date": f"{DATE:%F}",
            "lm_guise_version": __version__,
        }
        write_atomically(path, json.dumps(results, default=handle_non_serializable))
