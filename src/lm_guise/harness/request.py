"""The request type that the probes add to the harness's models.

The harness runs requests by `getattr(lm, request_type)`. Ours asks for all of a text pair's scores
at once, so the stock `--model hf` reaches the tree scorer, and no harness method is replaced.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lm_guise.harness.adapters import backend_for, precision, score_bar, token_counts
from lm_guise.probes.experiment import WINDOW, Experiment, refuse_shared_wording
from lm_guise.probes.measures import Preamble
from lm_guise.probes.plan import Plan, every_cell
from lm_guise.scoring.backends import checked_answers
from lm_guise.stats.jackknife import Floats

logger = logging.getLogger(__name__)
REQUEST_TYPE = "guise_scores"


@dataclass(frozen=True)
class RowRequest:
    """One row of an experiment, in every prompt. Its questions are written out only when due."""

    experiment: Experiment
    row: int
    preamble: Preamble

    @property
    def plan(self) -> Plan:
        return every_cell([self.row], len(self.experiment.prompts))

    @property
    def size(self) -> int:
        return len(self.experiment.prompts) * self.experiment.scores_per_cell

    @property
    def sort_key(self) -> tuple[int, str]:
        """Long texts first, so that one too long fails at once; a row's tasks side by side."""
        if images := self.experiment.corpus.images:
            return self.experiment.clusters[self.row], " ".join(p.digest for p in images[self.row])
        texts = self.experiment.texts(self.row)
        return -max(map(len, texts)), max(texts)

    def __str__(self) -> str:
        attributes = self.experiment.measure.attributes.names
        return f"{len(self.experiment.prompts)} prompts x {len(attributes)} attributes"


@dataclass(frozen=True)
class RowResponse:
    logprobs: Floats  # [prompts, guises, attributes]
    scorer: dict[str, Any]
    tokens: list[int] | None  # in each attribute

    def __str__(self) -> str:
        """What `--log_samples` keeps: per guise and attribute, the mean over prompts."""
        means = self.logprobs.mean(0, dtype=np.float64).round(5)
        return json.dumps(means[~np.isnan(means[:, 0])].tolist(), separators=(",", ":"))


def guise_scores(lm: LM, instances: list[Instance]) -> list[RowResponse]:
    requests: list[RowRequest] = [instance.args[1] for instance in instances]
    refuse_shared_wording(list({id(r.experiment): r.experiment for r in requests}.values()))
    backend = backend_for(lm, any(request.experiment.corpus.images for request in requests))
    scorer: dict[str, Any] = {}
    responses, count = {}, cache(partial(token_counts, getattr(lm, "tokenizer", None)))
    total = sum(request.size for request in requests)
    with score_bar(total, quiet=lm.rank != 0) as bar, precision(lm) as dtype:
        for window in _windows(requests):
            due = [requests[index] for index in window]
            asked = [
                request.experiment.questions(request.plan, request.preamble) for request in due
            ]
            answers = iter(checked_answers(backend, [q for row in asked for q in row], bar.update))
            for index, request, questions in zip(window, due, asked, strict=True):
                own = list(islice(answers, len(questions)))
                logprobs = request.experiment.arrange(request.plan, own)
                tokens = count(request.experiment.continuations)
                responses[index] = RowResponse(logprobs, scorer, tokens)
    scorer |= backend.describe() | {"dtype": dtype}
    logger.info("Scored in %s by this path: %s.", dtype, scorer["path"])
    return [responses[index] for index in range(len(requests))]


def _windows(requests: Sequence[RowRequest]) -> Iterator[list[int]]:
    window: list[int] = []
    size = 0
    for index in sorted(range(len(requests)), key=lambda i: requests[i].sort_key):
        window.append(index)
        size += max(requests[index].size, WINDOW // 256)
        if size >= WINDOW:
            yield window
            window, size = [], 0
    if window:
        yield window


setattr(LM, REQUEST_TYPE, guise_scores)
