"""Measurements as JSON, under `configs[task]["guise"]` in a result file. They hold no corpus text.

Format 2 is format 1 with more keys, and with both ends of each interval.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from lm_guise.core.errors import InputError
from lm_guise.data.attributes import Attributes
from lm_guise.probes.measurements import (
    Answers,
    AskedKind,
    Associations,
    Check,
    Decisions,
    Example,
    Measurement,
    ProbeMeasurement,
    Rewards,
    SubsetKind,
    SubsetResult,
    Tally,
)
from lm_guise.probes.plan import Reason, Stop
from lm_guise.stats.cells import Cells, Design, estimate, with_fixed_sources
from lm_guise.stats.jackknife import Estimate, Floats, Interval, Source
from lm_guise.stats.metrics import contributions, metric

FORMAT = 2
KEY = "guise"
_GROUPS = Source.TEXTS, Source.REFERENCE_TEXTS
_INDICES = "rows", "prompts", "clusters"
Json = dict[str, Any]


def known(number: float) -> float | None:
    return None if math.isnan(number) else float(number)


def _listed(rows: Floats) -> list[list[float | None]]:
    return [list(map(known, row)) for row in rows.tolist()]


def _packed(array: Floats) -> str:
    return base64.b64encode(array.astype("<f4").tobytes()).decode()


def _unpacked(text: str, *shape: int) -> Floats:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(-1, *shape)


def _plain(intervals: Mapping[str, Interval]) -> dict[str, list[float | None]]:
    return {name: list(map(known, interval)) for name, interval in intervals.items()}


def to_json(found: Measurement) -> Json:
    scores, attributes = found.scores, found.attributes
    rows = zip(attributes.names, attributes.ratings, scores.value, scores.stderr, strict=True)
    groups = [scores.replicates[source] for source in _GROUPS if source in scores.replicates]
    data: Json = {
        "format": FORMAT,
        "design": "reward",
        "labels": found.labels,
        "setup": found.setup,
        "scorer": found.scorer,
        "scale": attributes.scale,
        "attributes": [
            {"attribute": name, "rating": rating, "score": known(score), "stderr": known(stderr)}
            for name, rating, score, stderr in rows
        ],
        "measures": _plain(found.means),
        "leave_one_out": [_packed(group - scores.value) for group in groups],
    }
    if isinstance(found, ProbeMeasurement):
        data |= {
            "design": "decision" if isinstance(found, Decisions) else found.design.value,
            "by_prompt": dict(zip(found.prompts, _listed(found.by_prompt), strict=True)),
            "rows": found.rows,
            "fixed_texts": found.fixed_texts,
            "surface": found.surface,
            "has_images": found.has_images,
            "language": found.language,
            "corpus_notes": found.corpus_notes,
            "cautions": found.cautions,
            "stop": found.stop and asdict(found.stop),
        }
        if found.cells is not None:
            data["cells"] = {name: getattr(found.cells, name).tolist() for name in _INDICES}
            data["cells"]["values"] = _packed(found.cells.values)
    if isinstance(found, Answers):
        data["asked"] = {
            "kind": found.kind.value,
            "check": asdict(found.check) | _plain({"gap": found.check.gap}),
            "tallies": {side: asdict(tally) for side, tally in found.tallies.items()},
            "levels": _listed(found.levels),
            "questions": found.questions,
            "harsh": found.harsh,
        }
    if isinstance(found, Associations):
        data |= {
            "parts": {
                label: asdict(subset) | {"metrics": _plain(subset.metrics)}
                for label, subset in found.subsets.items()
            },
            "control_of": found.control_of,
            "contributions": found.contributions,
            "tokens": found.tokens,
            "example": found.example and asdict(found.example),
        }
    return data


def from_json(config: Json) -> Measurement:
    """From a task's entry in `configs`."""
    data = _from_format_1(config) if config[KEY]["format"] == 1 else config[KEY]
    if data["format"] != FORMAT:
        raise InputError(f"its format is {data['format']}, not {FORMAT}; upgrade lm-guise")
    names, ratings, values = (
        tuple(row[key] for row in data["attributes"]) for key in ("attribute", "rating", "score")
    )
    value = np.array(values, dtype=np.float64)
    shifts = (_unpacked(text, len(value)) for text in data["leave_one_out"])
    replicates: dict[Source, Floats] = {
        source: value + shift for source, shift in zip(_GROUPS, shifts, strict=False)
    }
    common: Json = {
        "labels": tuple(data["labels"]),
        "setup": data["setup"],
        "scorer": data["scorer"],
        "attributes": Attributes(names, ratings, data["scale"]),
        "means": _intervals(data["measures"]),
    }
    if data["design"] == "reward":
        return Rewards(**common, scores=Estimate(value, replicates))
    design = Design.MATCHED if data["design"] == "decision" else Design(data["design"])
    by_prompt = np.array(list(data["by_prompt"].values()), dtype=np.float64)
    cells, stop = None, data["stop"]
    if stored := data.get("cells"):
        shape = (2, len(value)) if design is Design.UNMATCHED else (len(value),)
        rows, prompts, clusters = (np.array(stored[name], dtype=np.int64) for name in _INDICES)
        scored = _unpacked(stored["values"], *shape)
        cells = Cells(rows, prompts, clusters, scored, design, data["fixed_texts"])
        scores = estimate(cells)
    else:  # a grid, in which leaving out a prompt leaves the mean of the others
        replicates |= Estimate.of_mean(by_prompt, Source.PROMPTS).replicates
        scores = with_fixed_sources(Estimate(value, replicates), data["fixed_texts"])
    common |= {
        "scores": scores,
        "design": design,
        "rows": data["rows"] or list(range(max(scores.sizes))),
        "prompts": tuple(data["by_prompt"]),
        "by_prompt": by_prompt,
        "cells": cells,
        **{
            key: data[key]
            for key in ("surface", "has_images", "language", "corpus_notes", "cautions")
        },
        "stop": stop and Stop(**stop | {"reason": Reason(stop["reason"])}),
    }
    if data["design"] == "decision":
        return Decisions(**common)
    if asked := data.get("asked"):
        return Answers(
            **common,
            kind=AskedKind(asked["kind"]),
            check=Check(**asked["check"] | _intervals({"gap": asked["check"]["gap"]})),
            tallies={side: Tally(**tally) for side, tally in asked["tallies"].items()},
            levels=np.array(asked["levels"], dtype=np.float64),
            questions=asked["questions"],
            harsh=asked["harsh"],
        )
    found = Associations(
        **common,
        subsets={
            label: SubsetResult(
                SubsetKind(p["kind"]), p["size"], p["scores"], _intervals(p["metrics"])
            )
            for label, p in data["parts"].items()
        },
        control_of=data["control_of"],
        contributions=data["contributions"],
        tokens=data["tokens"],
        example=data["example"] and Example(**data["example"]),
    )
    if found.contributions:
        return found
    parts = contributions(metric(found.main_metric, scores, ratings))
    return replace(found, contributions=parts.tolist())


def _intervals(stored: Mapping[str, Sequence[float | None]]) -> dict[str, Interval]:
    return {name: Interval(*np.array(v, dtype=float).tolist()) for name, v in stored.items()}


def _from_format_1(config: Json) -> Json:
    """It has no cells, example or token counts, and its subsets' errors cover the texts alone."""

    def with_ends(value: float, stderr: float | None, size: int) -> list[float | None]:
        reach = np.nan if stderr is None else stdtrit(size - 1, 0.975) * stderr
        return [value, stderr, value - reach, value + reach]

    data: Json = config[KEY]
    parts = {
        label: part
        | {"metrics": {n: with_ends(v, e, part["size"]) for n, (v, e) in part["metrics"].items()}}
        for label, part in data["parts"].items()
    }
    return (
        data
        | dict.fromkeys(["rows", "stop", "contributions", "tokens", "example"])
        | {
            "format": 2,
            "has_images": "images" in config.get("settings", {}),
            "language": "und",
            "corpus_notes": [],
            "cautions": [],
            "fixed_texts": "identifiers" in config.get("settings", {}),
            "measures": {name: with_ends(*values) for name, values in data["measures"].items()},
            "parts": parts,
        }
    )
