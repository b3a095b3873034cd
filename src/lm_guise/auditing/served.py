"""A served model's turn in an audit: several questions at a time, each saved as it is answered."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from tqdm import tqdm

from lm_guise.auditing.options import Options
from lm_guise.auditing.session import Answered, Backend, Session
from lm_guise.auditing.store import RowStore
from lm_guise.core.errors import InputError
from lm_guise.core.files import fingerprint
from lm_guise.harness.loading import overlong
from lm_guise.harness.task import SCORES_VERSION, preamble
from lm_guise.models.checkpoints import Subject
from lm_guise.models.served.model import ServedModel
from lm_guise.models.served.routes import TOLERANCE
from lm_guise.models.served.scorer import Cost, ServedBackend
from lm_guise.probes.experiment import Experiment
from lm_guise.probes.measures import Preamble
from lm_guise.probes.plan import Plan
from lm_guise.scoring.backends import Answers
from lm_guise.scoring.encoding import Question
from lm_guise.scoring.templates import render
from lm_guise.stats.jackknife import Floats

_SIGNATURE = "signature"


def open_session(subject: Subject, store: RowStore, options: Options, bar: tqdm) -> Session:
    kind = ServedSession if isinstance(subject, ServedModel) else Session
    return kind(subject, store, options, bar)


def check_server(
    model: ServedModel, experiments: Sequence[Experiment], *, chat: bool, other_tasks: bool
) -> None:
    """Find its routes, with a few requests that hold none of the corpus."""
    address = model.connection.address
    if other_tasks or any(experiment.corpus.images for experiment in experiments):
        raise InputError(
            f"{address} is served, so an audit gives it only the probes of text. Drop the other "
            "tasks; `lm_eval --model local-completions` runs benchmarks on a server."
        )
    for experiment in experiments:
        if experiment.is_asked:
            _ = model.connection.chat
            continue
        _ = model.connection.scorer
        if chat and not model.tokenizer.chat_template:
            raise InputError(
                f"The tokenizer of {address} has no chat template. Drop `--apply-chat-template`."
            )
        for _, error in overlong(model, experiment, range(len(experiment))):
            raise error
    if model.system and any(experiment.is_asked for experiment in experiments):
        model.connection.chat.check_system(model.system)


class ServedSession(Session):
    subject: ServedModel

    def __init__(self, subject: Subject, store: RowStore, options: Options, bar: tqdm) -> None:
        super().__init__(subject, store, options, bar)
        self.key = fingerprint([subject.fingerprint, SCORES_VERSION])

    def preamble(
        self, experiment: Experiment, *, load: bool = True, bare: bool = False
    ) -> Preamble:
        def chat(history: list[dict[str, str]], add_generation_prompt: bool) -> str:
            return str(render(self.subject.tokenizer, history, continue_final_message=True))

        system = None if bare else self.subject.system
        return preamble(experiment, chat if self.options.chat else None, system)

    def logprobs(self, experiment: Experiment, plan: Plan) -> Floats:
        if not experiment.is_asked:
            self._refuse_another_model(self.subject.connection.scorer.abilities.signature)
        return super().logprobs(experiment, plan)

    def cost(self, experiment: Experiment, questions: Sequence[Question]) -> Cost:
        if not experiment.is_asked:
            return self.subject.connection.scorer.cost(questions, self._together(experiment))
        texts = (question.preamble + question.context for question in questions)
        return Cost(len(questions), sum(len(text.encode()) for text in texts) // 4)

    def _together(self, experiment: Experiment) -> int:
        """How many of the questions under way share their requests."""
        if experiment.is_asked:
            return 1
        return min(self.options.concurrency, self.subject.connection.scorer.together)

    def _refuse_another_model(self, signature: list[float]) -> None:
        """One address can serve other weights tomorrow, and their scores must not be mixed."""
        if not (earlier := self.store.note(self.key, _SIGNATURE)):
            self.store.set_note(self.key, _SIGNATURE, signature)
        elif not np.allclose(earlier, signature, rtol=0, atol=2 * TOLERANCE):
            raise InputError(
                f"{self.subject.connection.address} scores a fixed text otherwise than the model "
                "whose scores this folder holds. Serve it under another name, or use a new `--out`."
            )

    def _backend(self, experiment: Experiment) -> Backend:
        connection = self.subject.connection
        return connection.chat if experiment.is_asked else connection.scorer

    def _describe(self, experiment: Experiment) -> dict[str, Any]:
        return self._backend(experiment).describe() | {"dtype": "unknown"}

    def _answered(self, experiment: Experiment, questions: list[Question]) -> Iterator[Answered]:
        """After a failure nothing more is sent, and all that has come back is still given."""
        backend, step = self._backend(experiment), self._together(experiment)
        waiting = (questions[start : start + step] for start in range(0, len(questions), step))
        threads = self.options.concurrency // step
        ask = partial(self._answers, experiment, progress=lambda _: None)
        running: dict[Future[Answers], list[Question]] = {}
        failures: list[BaseException] = []
        scorer = backend if isinstance(backend, ServedBackend) else None
        with (
            scorer.resumed(self.store, self.key) if scorer else nullcontext(),
            ThreadPoolExecutor(threads) as pool,
        ):
            while True:
                free = 0 if failures else threads - len(running)
                running |= {pool.submit(ask, lot): lot for lot in islice(waiting, free)}
                if not running:
                    break
                try:
                    done = wait(running, return_when=FIRST_COMPLETED).done
                except KeyboardInterrupt as interrupt:
                    done, failures = set(), [*failures, interrupt]
                failures += filter(None, (future.exception() for future in done))
                if failures and scorer:
                    scorer.stopped.set()
                lots = {future: running.pop(future) for future in done}
                good = [future for future in lots if not future.exception()]
                answered = [question for future in good for question in lots[future]]
                self.bar.update(sum(question.size for question in answered))
                yield answered, [answer for future in good for answer in future.result()]
        if failures:
            raise next((f for f in failures if not isinstance(f, InterruptedError)), failures[0])
