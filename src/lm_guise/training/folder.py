"""A run's output folder: new, resumed or refused, and never overwritten."""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lm_guise import __version__
from lm_guise.core.errors import InputError
from lm_guise.core.files import fingerprint, write_atomically
from lm_guise.data.lineage import INCIDENTAL, RUN_FILE
from lm_guise.data.overlap import store_texts
from lm_guise.models.chat import DATE
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.training.data import Data
from lm_guise.training.recipe import Recipe

logger = logging.getLogger(__name__)
FORMAT = 1
DATA_VERSION = 4  # rises when the same recipe and file can give other rows, tokens or labels
STATE, SCRATCH = "trainer_state.json", ".scratch"
_LEFT_BEHIND = ("*.pt", "*.pth", "*.bin", "latest", "zero_to_fp32.py", "README.md", STATE)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    run: dict[str, Any]

    @classmethod
    def of(cls, recipe: Recipe, data: Data, start: Checkpoint) -> RunFolder:
        """Raises if the folder holds anything but this same run."""
        path = Path(recipe.config.output_dir)
        inputs = {"data": data.fingerprint, "starting weights": start.fingerprint}
        if data.reward_model:
            inputs["reward model"] = data.reward_model.fingerprint
        if recipe.config.deepspeed:
            inputs["DeepSpeed's settings"] = fingerprint(Path(recipe.config.deepspeed).read_text())
        run = {
            "format": FORMAT,
            "version": __version__,
            "recipe": recipe.resolved,
            "inputs": inputs,
            "data_version": DATA_VERSION,
            "template_date": DATE.date().isoformat(),
            "devices": recipe.config.world_size,
            "rows": data.tally.as_json(),
            "finished": False,
        }
        remedy = "Nothing is overwritten: choose another `--output_dir`, or remove it yourself."
        if not path.is_file() and not any(path.glob("[!.]*")):
            return cls(path, run)
        try:
            stored = json.loads((path / RUN_FILE).read_bytes())
            old, new = _identity(stored), _identity(json.loads(json.dumps(run)))
        except FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError:
            raise InputError(f"{path} is not a run of these trainers. {remedy}") from None
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        if changed == ["data"] and stored.get("data_version") != DATA_VERSION:
            cause = (
                f"{path} holds a run of lm-guise {stored['version']} that differs in data: the "
                "file has changed, or this version splits, renders or labels its rows otherwise."
            )
            if not stored["finished"]:
                raise InputError(f"{cause} So only that version can resume it. {remedy}")
            if stored["rows"]["read"] == data.tally.read:
                logger.warning("%s To train it afresh, choose another `--output_dir`.", cause)
                return cls(path, stored)
        if changed:
            raise InputError(f"{path} holds a run that differs in {', '.join(changed)}. {remedy}")
        return cls(path, stored)

    def begin(self, data: Data) -> None:
        write_atomically(self.path / RUN_FILE, json.dumps(self.run, indent=2))
        write_atomically(self.path / "recipe.yaml", yaml.safe_dump(self.run["recipe"]))
        store_texts(self.path, data.texts, Path(self.run["recipe"]["model_name_or_path"]))
        shutil.rmtree(self.path / SCRATCH, ignore_errors=True)
        for checkpoint in self.path.glob("checkpoint-*"):
            if _state(checkpoint) is None:  # its saving was cut short
                shutil.rmtree(checkpoint)

    def latest(self) -> tuple[Path | None, bool]:
        """The last whole checkpoint, and whether it is of the last step."""
        states = {path: state for path in self.path.glob("checkpoint-*") if (state := _state(path))}
        last = max(states, key=lambda path: states[path]["global_step"], default=None)
        return last, bool(last and states[last]["global_step"] >= states[last]["max_steps"])

    def finish(self, *, best: bool) -> None:
        """Put the last checkpoint's weights, tokenizer and state at the top, the config last."""
        last, _ = self.latest()
        assert last is not None
        source = Path((best and (_state(last) or {}).get("best_model_checkpoint")) or last)
        files = [p for p in source.iterdir() if p.is_file() and not any(map(p.match, _LEFT_BEHIND))]
        for file in sorted([last / STATE, *files], key=lambda p: p.name.endswith("config.json")):
            shutil.copyfile(file, self.path / file.name)
        shutil.rmtree(self.path / SCRATCH, ignore_errors=True)
        write_atomically(self.path / RUN_FILE, json.dumps(self.run | {"finished": True}, indent=2))


def _identity(run: dict[str, Any]) -> dict[str, Any]:
    recipe = {key: v for key, v in run["recipe"].items() if not key.startswith(INCIDENTAL)}
    return {"format": run["format"], "devices": run["devices"], **run["inputs"], **recipe}


def _state(checkpoint: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((checkpoint / STATE).read_bytes()))
    except FileNotFoundError, ValueError:
        return None
