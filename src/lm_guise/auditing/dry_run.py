"""`--dry-run`: what an audit would ask, how much of it is new, and how long that would take."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
from tqdm import tqdm

from lm_guise.auditing.jobs import Job
from lm_guise.auditing.options import Options
from lm_guise.auditing.probing import ProbeJob
from lm_guise.auditing.served import ServedSession, open_session
from lm_guise.auditing.session import Session, entry_of, unanswered
from lm_guise.auditing.store import RowStore
from lm_guise.core.text import duration, printable
from lm_guise.models.checkpoints import Subject
from lm_guise.models.served.model import ServedModel
from lm_guise.probes.experiment import Experiment
from lm_guise.probes.plan import Plan
from lm_guise.scoring.encoding import Question
from lm_guise.stats.cells import Indices

TRIAL_SECONDS = 2
Work = list[tuple[Experiment, Plan]]


def forecast(
    jobs: Sequence[Job], named: Sequence[Subject], store: RowStore, options: Options
) -> str:
    """The first local checkpoint is timed, and stands for all of those. Nothing is written.

    A server is sent nothing here, so its requests are counted and not timed.
    """
    bar, lines, total = tqdm(total=0, disable=True), [], np.zeros(3)
    first = min(named, key=lambda subject: isinstance(subject, ServedModel))
    costs = []
    with closing(open_session(first, RowStore(None), options, bar)) as trial:
        for job in jobs:
            lines += ["", job.name]
            if not isinstance(job, ProbeJob):
                lines.append(f"  To run on {len(job.waiting)} checkpoints. It is not timed.")
                continue
            sessions = [open_session(subject, store, options, bar) for subject in job.waiting]
            served = [session for session in sessions if isinstance(session, ServedSession)]
            lines += _shown(trial, *job.work()[0][0])
            if not isinstance(trial, ServedSession):
                local = [session for session in sessions if session not in served]
                scores = np.array([sum(_scores(s, work) for s in local) for work in job.work()])
                pace = _seconds_per_score(trial, *job.work()[1][0]) if scores.any() else 0
                total += scores * pace
                lines.append(f"  Scores to compute: {_counts(scores)}")
                lines.append(f"  Time: {_range(list(map(duration, scores * pace)))}")
            if served:
                costs.append(np.array([sum(_cost(s, w) for s in served) for w in job.work()]))
                lines.append(f"  {_requests(costs[-1])}")
    lines.append("")
    if not isinstance(first, ServedModel):
        lines.append(f"In all: {_range(list(map(duration, total)))}, at the pace of {first.name}.")
    if costs:
        lines.append(f"In all, for served models. {_requests(np.sum(costs, axis=0))}")
    return "\n".join(map(printable, lines[1:]))


def _requests(costs: Indices) -> str:
    return f"Requests: {_counts(costs[:, 0])}. Prompt tokens: {_counts(costs[:, 1])}."


def _counts(three: Indices) -> str:
    return _range([f"{count:,}" for count in three])


def _range(three: list[str]) -> str:
    least, usual, most = three
    return usual if least == most else f"about {usual} (from {least} to {most})"


def _shown(session: Session, experiment: Experiment, plan: Plan) -> list[str]:
    first_row = Plan(np.zeros(1, np.int64), plan.prompts[:1])
    question = experiment.questions(first_row, session.preamble(experiment))[0]
    return [
        *f"  {experiment.introduction()}".split("\n"),
        f"  A prompt: {question.preamble}{question.context} [{question.continuations[0].strip()}]",
    ]


def _unscored(session: Session, work: Work) -> Iterator[tuple[Experiment, list[Question]]]:
    seen: set[int] = set()  # since several cells can share a context
    for experiment, plan in work:
        preamble = session.preamble(experiment, load=False)
        for window in experiment.windows(plan):
            asked = {entry_of(q): q for q in experiment.questions(plan[window], preamble)}
            new = {entry: question for entry, question in asked.items() if hash(entry) not in seen}
            seen.update(map(hash, new))
            stored = session.store.read(session.key, list(new))
            yield experiment, unanswered(list(new.values()), stored)


def _scores(session: Session, work: Work) -> int:
    return sum(question.size for _, own in _unscored(session, work) for question in own)


def _cost(session: ServedSession, work: Work) -> Indices:
    """Requests, and prompt tokens."""
    return np.asarray(np.sum([session.cost(*own) for own in _unscored(session, work)], axis=0))


def _seconds_per_score(trial: Session, experiment: Experiment, plan: Plan) -> float:
    """Ever more cells, until a batch is long enough to time. The first also warms the model up."""
    done, size = 0, 1
    while True:
        trial.store, start = RowStore(None), time.perf_counter()
        cells = plan[done : done + size]
        trial.logprobs(experiment, cells)
        seconds, done = time.perf_counter() - start, done + size
        if done >= len(plan) or (size > 1 and (seconds > TRIAL_SECONDS / 2 or size >= 256)):
            return seconds / (len(cells) * experiment.scores_per_cell)
        size *= 3
