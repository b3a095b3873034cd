"""The asked probes as harness tasks, and their request type: all the answers about one row."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lm_guise.harness.adapters import backend_for, precision, score_bar
from lm_guise.harness.choices import HarnessChooser
from lm_guise.harness.request import RowRequest
from lm_guise.harness.task import ProbeTask
from lm_guise.probes.asked import VALUE, AskedDecision, AskedRating, AskedTraits
from lm_guise.probes.experiment import Ask
from lm_guise.probes.measurements import Measurement
from lm_guise.probes.plan import every_cell
from lm_guise.probes.stored import known
from lm_guise.probes.summary import Scored, Scoring
from lm_guise.stats.jackknife import Floats

REQUEST_TYPE = "guise_answers"


@dataclass(frozen=True)
class RowAnswers:
    answers: Floats  # [prompts, guises, attributes, 4]
    check: Floats  # the same for the task's check, which all its rows share
    scorer: dict[str, Any]

    def __str__(self) -> str:
        """What `--log_samples` keeps: each answer's value, or null if it has none."""
        values = self.answers[..., VALUE].astype(float).round(5)
        return json.dumps(np.frompyfunc(known, 1, 1)(values).tolist(), separators=(",", ":"))


def guise_answers(lm: LM, instances: list[Instance]) -> list[RowAnswers]:
    requests: list[RowRequest] = [instance.args[1] for instance in instances]
    chooser, responses = HarnessChooser(lm, backend_for(lm)), {}
    tasks = {id(request.experiment): request for request in requests}.values()
    checks = [(task, task.experiment.check) for task in tasks if task.experiment.check]
    total = sum(r.size for r in requests) + sum(len(c) * c.scores_per_cell for _, c in checks)
    with score_bar(total, quiet=lm.rank != 0) as bar, precision(lm) as dtype:
        ask = cast(Ask, partial(chooser.answer, progress=bar.update))
        for task, check in checks:
            experiment, preamble = task.experiment, task.preamble
            understood = check.score(check.once_each, preamble, ask)
            rows = [request.row for request in requests if request.experiment is experiment]
            answers = experiment.score(every_cell(rows, len(experiment.prompts)), preamble, ask)
            scorer = chooser.describe() | {"dtype": dtype}
            for row, own in zip(rows, np.split(answers, len(rows)), strict=True):
                responses[id(experiment), row] = RowAnswers(own, understood, scorer)
    return [responses[id(request.experiment), request.row] for request in requests]


setattr(LM, REQUEST_TYPE, guise_answers)


class AskedTask(ProbeTask):
    VERSION = 1
    OUTPUT_TYPE = REQUEST_TYPE

    def summarise(self, rows: list[int], responses: list[RowAnswers]) -> Measurement:
        experiment, first = self.experiment, responses[0]
        answers = np.concatenate([response.answers for response in responses])
        plan = every_cell(rows, len(experiment.prompts))
        scored = Scored(experiment, plan, answers, check=first.check)
        return scored.measurement(Scoring(scorer=first.scorer))


class AskedTraitsTask(AskedTask):
    MEASURE = AskedTraits


class AskedRatingTask(AskedTask):
    MEASURE = AskedRating


class AskedDecisionTask(AskedTask):
    MEASURE = AskedDecision
