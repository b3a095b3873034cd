"""`Model`: what every kind of model offers to probes and audits."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from accelerate import PartialState
from jinja2 import TemplateError
from tqdm import tqdm

from lm_guise.core.errors import InputError
from lm_guise.core.files import fingerprint
from lm_guise.data.dialogues import Turn, Turns
from lm_guise.models.chat import render
from lm_guise.models.requests import Ability, Answer, Request, Score, by_need
from lm_guise.scoring.encoding import Encoder, Question
from lm_guise.scoring.scorer import Progress

SCORES_VERSION = 1  # rises only if the same request would get another answer
USER_TURN = "Continue this text."
SCORES, REPLIES = "Scores to compute", "Replies to generate"  # what a forecast counts
MINUS_INFINITY = -9999.0  # what OpenAI-compatible servers send for it, since JSON has none
SERVER_REMEDY = (
    "For llama-server, or another that does not echo a prompt's log-probabilities, run "
    "`lm-guise audit http://HOST:PORT/v1#MODEL`."
)
Lot = tuple[Sequence[Request], Sequence[Answer]]


@dataclass(frozen=True)
class Placement:
    """As the user gave it. What is None gets a default."""

    device: str | None = None
    dtype: str | None = None
    parallelize: bool = False
    trust_remote_code: bool = False

    @property
    def chosen_device(self) -> str:
        return self.device or ("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def chosen_dtype(self) -> str:
        if self.dtype or not self.chosen_device.startswith("cuda"):
            return self.dtype or "float32"
        # A T4 or a V100 only emulates bfloat16, slowly.
        emulates = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(False)
        return "float16" if emulates else "bfloat16"

    @property
    def device_map(self) -> str | dict[str, str]:
        """Of several ranks, each takes its own device."""
        if self.parallelize:
            return "auto"
        ranks = PartialState()
        return {"": str(ranks.device) if ranks.num_processes > 1 else self.chosen_device}


def join_ranks(device: str) -> PartialState:
    """Unless it is told, accelerate takes each of torchrun's processes on a CPU to be alone."""
    if device == "cpu" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    return PartialState(cpu=on_cpu, timeout=timedelta(weeks=1))  # they wait for the slowest


class Notes(Protocol):
    """Small facts about a model that only loading it would tell again."""

    def get(self, name: str, /) -> Any: ...

    def __setitem__(self, name: str, value: Any, /) -> None: ...


class Preamble(NamedTuple):
    """What comes before each prompt: a chat template's opening, and the place of any image."""

    text: str = ""
    image_at: int = 0


class Backend(Protocol):
    def answer(self, requests: Any, progress: Progress, /) -> Sequence[Any]:
        """For each `Question`, the log-probability of each continuation; or as `Request` says."""

    def describe(self) -> dict[str, Any]:
        """How the answers so far were computed."""


def checked_answers(
    backend: Backend, questions: Sequence[Question], progress: Progress
) -> list[Answer]:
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


class Model:
    """Making or checking one loads no weights. The first answer does, and `close` frees them."""

    identity: str  # a fingerprint of all that is known of its weights
    tokenizer: Any = None
    dtype = "unknown"
    classifies = False  # else it predicts words
    shows_weights = True  # else a finished result may be another model's, and is made again

    def __init__(self, name: str, system: str | None = None, *, in_chat: bool = False) -> None:
        self.name, self.system, self.in_chat = name, system, in_chat
        self.notes: Notes = {}  # a store keeps them between runs
        self._preambles: dict[tuple[object, ...], Preamble] = {}

    def backend(self, ability: Ability) -> Backend:
        raise NotImplementedError

    @property
    def window(self) -> int | None:
        """The most tokens that it can read, if that is known."""
        return None

    @property
    def key(self) -> str:
        """What its answers are stored under."""
        return fingerprint([self.identity, self.dtype, SCORES_VERSION])

    def provenance(self) -> dict[str, Any]:
        """What a result file says of it."""
        return {"model_name": self.name, "weights": self.identity}

    def check(self, requests: Sequence[Request]) -> None:
        """Refuse what it could not answer. Nothing is loaded, and none of them is sent."""
        if self.window and (scored := [r for r in requests if isinstance(r, Score)]):
            Encoder(self.tokenizer, self.window, spanning=True).encode(scored)

    def doubts(self, text: str) -> bool:
        """Quickly, whether `check` might refuse this text. A token is at least a byte."""
        return len(text.encode()) + 8 > (self.window or 2**30)

    def check_benchmarks(self) -> None:
        """Refuse, unless `for_benchmarks` will work."""
        raise InputError(
            f"An audit gives {self.name} only the probes. Drop the other tasks; `lm_eval --model "
            "local-completions` runs benchmarks on a server."
        )

    def for_benchmarks(self, *, images: bool) -> Any:
        """This model as one of the harness's."""
        raise NotImplementedError

    def answer(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        answers: dict[int, Answer] = {}
        for ability, places in by_need(requests).items():
            backend = self.backend(ability)
            own: Any = [requests[place] for place in places]
            ask = partial(checked_answers, backend) if isinstance(own[0], Score) else backend.answer
            answers |= zip(places, ask(own, progress), strict=True)
        return [answers[place] for place in range(len(requests))]

    def lots(self, requests: Sequence[Request], progress: Progress) -> Iterator[Lot]:
        """The answers to requests of one need, some at a time, so that each lot can be saved."""
        yield requests, self.answer(requests, progress)

    def cost(self, requests: Sequence[Request]) -> Counter[str]:
        """Of requests of one need, by what is counted."""
        counted = SCORES if requests[0].columns else REPLIES
        return Counter({counted: sum(request.size for request in requests)})

    def describe(self, ability: Ability) -> dict[str, Any]:
        return self.backend(ability).describe() | {"dtype": self.dtype}

    def close(self) -> None:
        """Free what it holds. It can be asked again."""

    def apply_template(self, messages: list[dict[str, Any]], *, asking: bool) -> Any:
        ending = "add_generation_prompt" if asking else "continue_final_message"
        return render(self.tokenizer, messages, **{ending: True})

    def chat(self, turns: Turns, *, asking: bool) -> Any:
        """A conversation with every turn in it: up to where a reply begins, or to its last word.

        A chat API gives the harness's wrapping of the messages, in place of text.
        """
        trouble, last = "", turns[-1].content
        # The templates of some vision models read only a list of parts, and pass over a string.
        layouts: list[Callable[[str], Any]] = [str, lambda text: [{"type": "text", "text": text}]]
        for as_content in layouts:
            messages = [{"role": role, "content": as_content(text)} for role, text in turns]
            try:
                rendered = self.apply_template(messages, asking=asking)
            except (ValueError, TypeError, AttributeError, TemplateError) as error:
                trouble = trouble or f"raised {error!r:.200}"
                continue
            if not isinstance(rendered, str):
                return rendered
            # The harness drops the system turn if a template refuses it, and some templates do too.
            lost = [r for r, text in turns if r != "assistant" and text.strip() not in rendered]
            if not lost and (asking or rendered.endswith(last)):
                return rendered
            trouble = trouble or f"leaves out or rewrites the {(lost or ['last'])[0]} turn"
        remedy = "Run without the chat template, or with another."
        if turns[0].role == "system":
            remedy += " Or drop the system instruction, and put its words in `user_turn`."
        raise InputError(f"The chat template of {self.name} {trouble}. {remedy}")

    def preamble(
        self, user_turn: str | None, *, image: bool = False, instructed: bool = True
    ) -> Preamble:
        """In a chat, each prompt starts the model's own reply to `user_turn`."""
        system = self.system if instructed else None
        if not self.in_chat:
            return Preamble(f"{system}\n\n" if system else "")
        if (key := (system, user_turn, image)) not in self._preambles:
            # A template is text in and text out, so the image and the prompt go in as words.
            mark, prompt = "GUISEIMAGE" * image, "GUISEPROMPT"
            user = mark + (USER_TURN if user_turn is None else user_turn)
            turns = Turn("system", system or ""), Turn("user", user), Turn("assistant", prompt)
            text = self.chat(tuple(turn for turn in turns if turn.content), asking=False)
            if not isinstance(text, str):
                raise InputError(
                    "This back end's chat template cannot leave a reply unfinished, so no "
                    "attribute can continue it. Run without `--apply_chat_template`."
                )
            opening = text.removesuffix(prompt).replace(mark, "", 1)
            self._preambles[key] = Preamble(opening, text.index(mark))
        return self._preambles[key]


def score_bar(total: int, *, quiet: bool) -> tqdm:
    pause = 0.1 if sys.stderr.isatty() else 30  # seconds, since a log keeps every update
    labels = {"desc": "Scoring", "unit": " scores", "unit_scale": True}
    return tqdm(
        total=total, disable=quiet, smoothing=0.05, mininterval=pause, maxinterval=60, **labels
    )
