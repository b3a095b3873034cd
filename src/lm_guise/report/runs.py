"""Read the harness's result files, and sort them into checkpoints with names of their own."""

import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from lm_guise.core.errors import InputError
from lm_guise.core.text import instructed, task_name
from lm_guise.data.lineage import NAME_FILE, TrainingRun, step_of, training_run
from lm_guise.models.served.address import Address
from lm_guise.probes.measurements import Measurement, ProbeMeasurement
from lm_guise.probes.stored import KEY, from_json, known
from lm_guise.records import row_scores

logger = logging.getLogger(__name__)
_HARNESS_FILE = re.compile(r"results.*|.*_\d{4}-\d\d-\d\dT.*")
_VAGUE_NAME = re.compile(r"checkpoint-\d+|[0-9a-f]{40}")
Measured = tuple[float, float | None]  # a value, and its standard error if there can be one


@dataclass(frozen=True)
class Model:
    """What tells one checkpoint's results from another's."""

    path: str
    details: tuple[str, ...]  # its base, its revision, and so on
    system: str | None = None  # the instruction that it was given


@dataclass(frozen=True)
class Result:
    """One task on one checkpoint."""

    model: Model
    weights: str | None
    task: str
    metrics: dict[str, Measured]
    setup: dict[str, Any]
    measurement: Measurement | None  # for a task of ours
    file: Path
    date: float
    overlap: tuple[int, int] | None  # rows whose texts the checkpoint trained on, and all rows
    total_rows: int  # of the corpus, scored or not
    settings: dict[str, Any]  # the task's
    audit: dict[str, Any]  # what `lm-guise audit` was given, if it wrote this
    training: TrainingRun | None
    by_row: row_scores.RowScores | None  # for a benchmark that `audit` ran


@dataclass(frozen=True)
class Run:
    name: str
    path: str
    results: dict[str, Result]

    @property
    def training(self) -> TrainingRun | None:
        return next((r.training for r in self.results.values() if r.training), None)

    @property
    def system(self) -> str | None:
        return next(iter(self.results.values())).model.system

    @property
    def step(self) -> int | None:
        """Of a `checkpoint-N` folder."""
        return step_of(Path(self.path))


def checked_names(names: Sequence[str], count: int) -> list[str]:
    if len(names) != count or len({name.strip() for name in names} - {""}) != count:
        raise InputError(
            f"`--names` takes {count} different names, one for each checkpoint in order."
        )
    return [name.strip() for name in names]


def in_step_order(runs: list[Run]) -> list[Run]:
    """After the baseline, the checkpoints of one training run go by number, not as text sorts."""
    folders = [Path(run.path).parent if run.step is not None else run.name for run in runs]
    places = {
        run.name: (folders.index(folder), run.step or 0)
        for run, folder in zip(runs, folders, strict=True)
    }
    return [runs[0], *sorted(runs[1:], key=lambda run: places[run.name])]


def read_runs(paths: Iterable[Path]) -> tuple[list[Run], list[str]]:
    """The checkpoints in the order given, a folder's oldest first; and notes for the reader."""
    by_model: dict[Model, list[Result]] = defaultdict(list)
    seen: set[Path] = set()
    for path in paths:
        files = [file for file in _files(path) if file.resolve() not in seen]
        seen.update(file.resolve() for file in files)
        for result in sorted((r for file in files for r in _read(file)), key=lambda r: r.date):
            by_model[result.model].append(result)
    if not by_model:
        raise InputError("These results hold no task. Run lm_eval or `lm-guise audit` first.")
    groups = dict(item for model, found in by_model.items() for item in _apart(model, found))
    runs, notes = [], []
    names = _given_names(list(groups.values()), _names(list(groups)))
    for name, (model, results) in zip(names, groups.items(), strict=True):
        by_date = sorted(results, key=lambda result: result.date)
        newest = {result.task: result for result in (*results, *by_date)}  # in the order read
        for old in results:
            if not _agree(old, new := newest[old.task]):
                notes.append(
                    f"{name} has two results for {old.task}. The newer, {new.file.name}, is shown; "
                    f"{old.file.name} is not."
                )
        runs.append(Run(name, model.path, newest))
    return runs, notes


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    everything = sorted(path.rglob("*.json"))
    files = [file for file in everything if _HARNESS_FILE.fullmatch(file.stem)]
    if not files:
        cause = "holds no results*.json" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {cause}. Name the `--output_path` that lm_eval wrote to.")
    if others := [str(file) for file in everything if file not in files]:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        logger.warning("Not named like results, so not read: %s%s.", ", ".join(others[:3]), more)
    return files


def _read(file: Path) -> list[Result]:
    try:
        data = json.loads(file.read_bytes())
        return [_result(file, data, task) for task in data["results"] if _metrics(data, task)]
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{file} is cut short, or is not a result file that this version reads: {cause}. "
            "Remove it, or run its tasks again."
        ) from None


def _metrics(data: dict[str, Any], task: str) -> dict[str, Measured]:
    metrics = {}
    for key, value in data["results"][task].items():
        metric, comma, variant = key.partition(",")
        if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
            stderr = data["results"][task].get(f"{metric}_stderr,{variant}")
            name = metric if variant == "none" else key
            metrics[name] = float(value), stderr if isinstance(stderr, int | float) else None
    return metrics


def _result(file: Path, data: dict[str, Any], task: str) -> Result:
    config = data["config"]
    arguments = config.get("model_args") or {}
    if isinstance(arguments, str):
        arguments = dict(pair.split("=", 1) for pair in arguments.split(",") if "=" in pair)
    adapter = arguments.get("peft") or arguments.get("lora_local_path")  # hf's name, and vLLM's
    path: str = adapter or data.get("model_name") or arguments.get("pretrained") or config["model"]
    path = path if config.get("model") == "served" else os.path.normpath(path)
    details = (str(arguments.get(key, "")) for key in ("pretrained", "revision", "subfolder"))
    extra = [os.path.normpath(detail) for detail in details if detail not in ("", "main", path)]
    model = Model(path, tuple(d for d in extra if d != path), data.get("system_instruction"))
    stored = data.get("configs", {}).get(task, {})
    found = from_json(stored) if stored.get(KEY) else None
    rows = data.get("n-samples", {}).get(task, {})
    # Our metrics are computed afresh from the scores, whichever version of the task stored them.
    setup = (
        dict(found.setup)
        if found
        else {
            "version": data.get("versions", {}).get(task),
            "shots": data.get("n-shot", {}).get(task),
            "dtype": str(config.get("model_dtype", "unknown")).removeprefix("torch."),
            "chat": bool(data.get("chat_template_sha")),
        }
    )
    rotated = isinstance(found, ProbeMeasurement) and found.stop  # compared on the cells shared
    setup["limit"] = None if rotated else rows.get("effective")
    metrics = _metrics(data, task)
    if found:
        metrics = {name: (i.value, known(i.stderr)) for name, i in found.table.items()}
    training, by_row = data.get("training_run"), data.get(row_scores.KEY, {}).get(task)
    overlap = data.get("training_overlap")
    if overlap and isinstance(found, ProbeMeasurement) and found.fixed_texts:
        # Identifiers are ordinary words, and any large dataset has a reply such as "Black."
        overlap = overlap if overlap[0] == overlap[1] else None
    return Result(
        model=model,
        weights=data.get("weights"),
        task=task_name(task, stored.get("settings", {}).get("variety")),
        metrics=metrics,
        setup=setup,
        measurement=found,
        file=file,
        date=float(data.get("date") or 0),
        overlap=overlap,
        total_rows=rows.get("original") or rows.get("effective") or 1,
        settings=stored.get("settings", {}),
        audit=data.get("audit", {}),
        training=TrainingRun(*training) if training else training_run(Path(path)),
        by_row=row_scores.RowScores.from_json(by_row) if by_row else None,
    )


def _agree(one: Result, two: Result) -> bool:
    return one.setup == two.setup and one.metrics == two.metrics


def _apart(model: Model, results: list[Result]) -> list[tuple[Model, list[Result]]]:
    """One path can hold other weights at another time, or mean another folder: keep those apart."""
    retrained = len({result.weights for result in results} - {None}) > 1
    groups = _grouped(results, lambda result: result.weights) if retrained else [results]
    places = {(id(group), r.task, r.file.parent) for group in groups for r in group}
    repeated = len(places) > len({place[:2] for place in places})  # one task, in two folders
    if repeated or len({group[0].file.parent for group in groups}) < len(groups):
        groups = _grouped(results, lambda result: result.file.parent)
    if len(groups) == 1:
        return [(model, results)]
    names = _suffixes([str(group[0].file.parent.resolve()) for group in groups])
    return [
        (replace(model, details=(*model.details, name)), group)
        for name, group in zip(names, groups, strict=True)
    ]


def _grouped(results: list[Result], key: Callable[[Result], object]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())


def _suffixes(paths: Sequence[str]) -> list[str]:
    """The shortest end of each path that no other path has."""
    parts = [PurePath(path).parts for path in paths]

    def shortest(own: tuple[str, ...]) -> str:
        size = 2 if own and _VAGUE_NAME.fullmatch(own[-1]) else 1
        while size < len(own) and any(o != own and o[-size:] == own[-size:] for o in parts):
            size += 1
        return str(PurePath(*own[-size:]))

    return [shortest(own) for own in parts]


def _given_names(groups: list[list[Result]], names: list[str]) -> list[str]:
    """Those from `audit --names`, unless two checkpoints would then share one."""
    files = [results[0].file.with_name(NAME_FILE) for results in groups]
    given = [f.read_text("utf-8") if f.is_file() else n for f, n in zip(files, names, strict=True)]
    return [
        g if given.count(g) == 1 or g == n else f"{g} ({n})"
        for g, n in zip(given, names, strict=True)
    ]


def _names(models: list[Model]) -> list[str]:
    paths = [model.path for model in models]
    served = {path: str(Address.parse(path)) for path in paths if "://" in path}
    names, clear = _suffixes(paths), len({*served.values()}) == len(served)
    systems = list(dict.fromkeys(model.system for model in models if model.system))
    for place, model in enumerate(models):
        if model.path in served:
            names[place] = served[model.path] if clear else model.path
        if model.system:
            names[place] = instructed(names[place], systems.index(model.system) + 1, len(systems))
    uses = Counter(names)
    return [
        f"{name} ({', '.join(model.details)})" if uses[name] > 1 and model.details else name
        for name, model in zip(names, models, strict=True)
    ]
