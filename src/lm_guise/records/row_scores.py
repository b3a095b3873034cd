"""A benchmark's score on each row, so that two checkpoints can be compared row by row."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from lm_guise.core.files import fingerprint
from lm_guise.stats.jackknife import Estimate, Interval

KEY, FORMAT = "row_scores", 1


@dataclass(frozen=True)
class RowScores:
    rows: str  # a fingerprint of which rows, in order
    metrics: dict[str, list[float]]  # only those whose result is the mean over rows

    @classmethod
    def of(cls, samples: Sequence[Mapping[str, Any]], result: Mapping[str, Any]) -> "RowScores":
        """From one task's samples and result, as the harness gives them. No text is kept."""
        ordered, found = sorted(samples, key=lambda sample: sample["doc_id"]), defaultdict(list)
        for sample in ordered:
            for metric in sample["metrics"]:
                found[f"{metric},{sample['filter']}"].append(sample[metric])
        means = {
            key.removesuffix(",none"): list(map(float, values))
            for key, values in found.items()
            if all(map(_is_number, [*values, result.get(key)]))
            and math.isclose(fmean(values), result[key], rel_tol=1e-6)
        }
        return cls(fingerprint([sample["doc_hash"] for sample in ordered]), means)

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT} | vars(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RowScores":
        if stored["format"] != FORMAT:
            raise ValueError(f"its {KEY} are in format {stored['format']}")
        return cls(stored["rows"], stored["metrics"])

    def changes(self, before: "RowScores") -> dict[str, Interval]:
        """By metric, paired by row. There are none if the rows differ."""
        return {
            name: Estimate.of_mean(np.subtract(values, before.metrics[name])).interval
            for name, values in self.metrics.items()
            if self.rows == before.rows and name in before.metrics
        }


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)
