"""For an undecided result: the command that would decide it, and what that would cost."""

import json
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_guise.core.text import duration, listing
from lm_guise.data.lists import read_prompts
from lm_guise.data.settings import GROUP, OF_TEXTS, TEXT_KEYS, locate
from lm_guise.probes.measurements import Answers, ProbeMeasurement
from lm_guise.report.compare import MARGIN
from lm_guise.report.runs import Result
from lm_guise.stats.jackknife import TEXT_SOURCES, Estimate, Source

SAFETY = 2.5  # standard errors between the estimate and what it must clear; 2 would fail by half


@dataclass(frozen=True)
class NextStep:
    needs: str  # in words, with the cost
    command: str


def to_decide(
    estimate: Estimate,
    bound: float,
    results: Sequence[Result],
    found: ProbeMeasurement,
    margin: float,
) -> NextStep:
    """If the estimate stays where it is. `results` are the baseline's and its own."""
    last, size = results[-1], abs(float(estimate.value))
    aim = float(f"{max(size, bound - size, 1e-6) / SAFETY:.2g}")
    variances = {source: float(v) for source, v in estimate.variances.items()}
    if math.isnan(sum(variances.values())):
        more = "prompts" if found.fixed_texts else "pairs"
        lacking = [more] * (found.fixed_texts or last.total_rows < 2)
        return NextStep(
            f"It takes more independent {more}: one gives no error.",
            _command(results, None, lacking, margin),
        )
    texts = sum(variances.get(source, 0) for source in TEXT_SOURCES)
    seeds = variances.get(Source.SEEDS, 0)
    per_prompt = max(0, float(estimate.stderr) ** 2 - texts - seeds) * len(found.prompts)
    prompts = len(found.prompts) if found.stop else _bank_size(last) or len(found.prompts)
    if found.stop and found.fixed_texts:
        prompts = found.stop.available // len(found.rows)
    # The variance of one text in one prompt. A grid has averaged the second part away.
    per_cell = texts * len(found.rows)
    if found.cells is not None and not found.stop:
        per_cell += variances.get(Source.CELLS, 0) * (len(found.prompts) - 1) * len(found.rows)
    room, lacking, wants = aim**2, [], []
    if seeds > room / 2:
        wants.append(
            f"{math.ceil(len(estimate.replicates[Source.SEEDS]) * seeds / (room / 2))} seeds"
        )
    room -= min(seeds, room / 2)
    rows = last.total_rows - (found.stop.left_out if found.stop else 0)
    for_prompts = room if found.fixed_texts else max(room - per_cell / rows, room / 2)
    if per_prompt / prompts > for_prompts:
        wanted = math.ceil(per_prompt / for_prompts)
        lacking.append("prompts")
        wants.append(f"{wanted:,} prompts (there are {prompts:,})")
        prompts = wanted
    if found.fixed_texts:
        cells = rows * prompts
    elif (cells := math.ceil(per_cell / (room - per_prompt / prompts))) > rows + 1:
        more, clusters = "images" if found.has_images else "pairs", max(found.scores.sizes)
        lacking.append(more)
        many = f"{cells / rows:.1f} times as many independent {more}"
        wants.append(
            many if clusters < len(found.rows) else f"{cells:,} {more} (there are {rows:,})"
        )
    done = found.stop.cells if found.stop and not lacking else 0
    scores = max(1, cells - done) * 2 * len(found.attributes.names) * len(results)
    cost = f"at least {scores:,} more {'answers' if isinstance(found, Answers) else 'scores'}"
    if pace := last.audit.get("seconds_per_score"):
        cost += f", or {duration(scores * pace)} at this audit's pace"
    needs = f"It takes a standard error of {aim:g}" + (
        f", and for that about {listing(wants)}" if wants else ""
    )
    return NextStep(f"{needs}: {cost}.", _command(results, aim, lacking, margin))


def _bank_size(result: Result) -> int | None:
    """The prompts that the default plan would rotate, where they are bundled."""
    settings = result.settings
    name = settings.get("prompt_bank") or (not result.audit and f"{settings.get('prompts')}_bank")
    path = locate("prompts", name) if name and Path(name).stem == name else None
    return len(read_prompts(path)) if path and path.is_file() else None


def _given_settings(result: Result) -> dict[str, Any]:
    """Of the task's settings, those that were the user's."""
    settings, metadata = result.settings, result.audit.get("metadata", {})
    given = {*metadata, *metadata.get(GROUP, ()), *metadata.get(result.task.partition(":")[0], ())}
    if not result.audit:  # from `lm_eval`, which does not say; but a bundled name has no suffix
        given = {key for key, value in settings.items() if re.search(r"\.[a-z]", json.dumps(value))}
    given |= {*TEXT_KEYS, *OF_TEXTS} if given & {*TEXT_KEYS} else {"variety"}
    return {key: value for key, value in settings.items() if key in given - {"precision"}}


def _server_flags(by_model: list[list[str]]) -> list[str]:
    """Each served model's `--tokenizer` in order, and each server's `--key-env` once."""
    pairs = [pair for own in by_model for pair in zip(own[::2], own[1::2], strict=True)]
    keys = dict.fromkeys(pair for pair in pairs if pair[0] == "--key-env")
    return [word for pair in (*(p for p in pairs if p not in keys), *keys) for word in pair]


def _command(
    results: Sequence[Result], precision: float | None, lacking: list[str], margin: float
) -> str:
    last, task = results[-1], results[-1].task.partition(":")[0]
    if last.audit.get("in_memory"):
        return f"lm_guise.audit(..., tasks={task!r}, precision={precision})"
    own = {key: value for key, value in _given_settings(last).items() if key not in lacking}
    by_path = {result.model.path: result for result in results}  # with an instruction, or without
    words = ["lm-guise", "audit", *by_path, "--tasks", task]
    words += last.audit.get("flags", [])
    if last.model.system and last.model.system not in words:
        words += ["--system-instruction", last.model.system]
    words += _server_flags([result.audit.get("server_flags", []) for result in by_path.values()])
    words += ["--metadata", json.dumps(own, ensure_ascii=False)] if own else []
    for key in lacking:
        words += [f"--{key}", *[f"MORE_{key.upper()}"] * (2 if key == "images" else 1)]
    words += ["--precision", f"{precision:g}"] if precision else []
    words += ["--margin", f"{margin:g}"] if margin != MARGIN else []
    return shlex.join([*words, "--out", str(last.file.parents[2]) if last.audit else "results"])
