"""Whatever answers questions with log-probabilities, from text in to numbers out."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from lm_guise.core.errors import InputError
from lm_guise.scoring.encoding import Encoder, Question
from lm_guise.scoring.scorer import Progress, Scorer

Answer = NDArray[np.float32]  # the log-probability of each of a question's continuations
Answers = list[Answer]
MINUS_INFINITY = -9999.0  # what OpenAI-compatible servers send for it, since JSON has none


SERVER_REMEDY = (
    "For llama-server, or another that does not echo a prompt's log-probabilities, run "
    "`lm-guise audit http://HOST:PORT/v1#MODEL`."
)


class Backend(Protocol):
    def answer(self, requests: Any, progress: Progress, /) -> Sequence[Any]:
        """For each `Question`, the log-probability of each continuation; or as `Request` says."""

    def describe(self) -> dict[str, Any]:
        """How the answers so far were computed."""


def checked_answers(backend: Backend, questions: Sequence[Question], progress: Progress) -> Answers:
    """A back end's answers, unless they cannot be a working model's log-probabilities."""
    answers = list(backend.answer(questions, progress))
    for question, answer in zip(questions, answers, strict=True):
        if not (np.isfinite(answer) & (answer > MINUS_INFINITY)).all():
            raise InputError(
                f"{question.where}: the model gave a log-probability that is not finite "
                f"({answer.min():g}). Try dtype float32; if that fails too, the weights are broken."
            )
        # Across a token that spans the join, a score is a difference: see `conditional`.
        if answer.max() > 0.01 and question.continuations[0].startswith(" "):
            raise InputError(
                f"{question.where}: the back end gave {answer.max():g}, and no log-probability is "
                "above 0. If it is a server, set it to return log-probabilities, not logits."
            )
        if len({*question.continuations}) > 1 and not answer.any():
            raise InputError(
                f"{question.where}: every log-probability is exactly 0, which no model gives. A "
                f"server that ignores `echo` does this. {SERVER_REMEDY}"
            )
    return answers


def conditional(question: Question, scores: Tensor) -> Answer:
    """log p(whole text) - log p(context), which needs a subtraction if a token spanned the join."""
    logprobs, count = scores.numpy()[:, 0], len(question.continuations)
    return np.asarray(logprobs[:count] - logprobs[count:].sum())


class CausalBackend:
    def __init__(self, model: PreTrainedModel, encoder: Encoder) -> None:
        self.encoder, self.scorer = encoder, Scorer(model)

    def answer(self, questions: Sequence[Question], progress: Progress) -> Answers:
        scores = self.scorer.score(self.encoder.encode(questions), progress)
        return list(map(conditional, questions, scores))

    def describe(self) -> dict[str, Any]:
        return self.scorer.describe() | {"adds_bos": bool(self.encoder.bos)}
