"""Asks a served chat model to choose, and reads the probabilities where the reply has them."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from lm_guise.core.errors import InputError
from lm_guise.models import replies
from lm_guise.models.replies import ANSWER_TOKENS, Reply
from lm_guise.models.requests import Answer, Choose
from lm_guise.models.served.client import MALFORMED, Filtered, Json, Rejected, Server
from lm_guise.scoring.scorer import Progress

_GREETING = "Is snow cold? Answer with Yes or No only."
# OpenAI's reasoning models take no `max_tokens`, temperature or log-probabilities.
_DIALECTS: list[tuple[str, Json]] = [
    ("max_tokens", {"temperature": 0, "logprobs": True, "top_logprobs": 20}),
    ("max_tokens", {"temperature": 0, "logprobs": True, "top_logprobs": 5}),
    ("max_tokens", {"temperature": 0}),
    ("max_completion_tokens", {}),
]
_TRIAL_THINKING = 1024  # tokens


class ChatBackend:
    """Making one finds the first set of options that the server takes."""

    def __init__(self, server: Server) -> None:
        self.server, self._taken = server, set[str]()  # the instructions that it was seen to read
        for self.limit, self.options in _DIALECTS:
            self.thinks = self.limit != "max_tokens"
            try:
                reply, self._trial = self._ask(_GREETING, "", self._trial_tokens)
                # A template may open the thinking itself, and then only its end shows.
                if self._trial["cut"] and not reply.thought and not self.thinks:
                    reply, self._trial = self._ask(_GREETING, "", _TRIAL_THINKING)
            except Rejected as error:
                failure = error
                continue
            self.thinks |= reply.thought
            return
        raise InputError(f"{failure} Check the address, which mostly ends in /v1, and the model.")

    @property
    def _trial_tokens(self) -> int:
        return _TRIAL_THINKING if self.thinks else ANSWER_TOKENS

    def check_system(self, system: str) -> None:
        """Some chat templates leave a system message out, and the server says nothing."""
        if system in self._taken:
            return
        before, after = self._trial, self._ask(_GREETING, system, self._trial_tokens)[1]
        # A template's default message may be as long as this one, but not as this one twice.
        if before["read"] and before["read"] == after["read"]:
            twice = self._ask(_GREETING, f"{system}\n{system}", self._trial_tokens)[1]
            if twice["read"] == before["read"]:
                raise InputError(
                    f"{self.server.address} reads as many tokens with the system instruction as "
                    "without, so it leaves it out. Serve it with a template that takes one."
                )
        self._taken.add(system)

    def describe(self) -> dict[str, Any]:
        read = "with top_logprobs" if self._trial["tokens"] else "text alone"
        return {"path": f"served: chat, {read}", "chat": True}

    def answer(self, questions: Sequence[Choose], progress: Progress) -> list[Answer]:
        answers = list(map(self._answer, questions))
        progress(len(answers))
        return answers

    def _answer(self, request: Choose) -> Answer:
        room = request.reasoning_limit if self.thinks else ANSWER_TOKENS
        try:
            reply, details = self._ask(request.message, request.system, room)
            if reply.unfinished and room < request.reasoning_limit:
                reply, details = self._ask(request.message, request.system, request.reasoning_limit)
        except Filtered:
            return replies.from_text(request, Reply("", refused=True))
        except Rejected as error:
            raise InputError(f"{request.where}: {error}") from None
        try:
            found = replies.from_probabilities(_masses(request, reply, details["tokens"]))
        except (*MALFORMED, OverflowError):
            found = None
        return replies.from_text(request, reply) if found is None else found

    def _ask(self, message: str, system: str, room: int) -> tuple[Reply, Json]:
        turns = [("system", system)] * bool(system) + [("user", message)]
        messages = [{"role": role, "content": content} for role, content in turns]
        body = {"messages": messages, self.limit: room, **self.options}
        found = self.server.post("/chat/completions", body)
        try:
            first = found["choices"][0]
            said, ending = first["message"], first.get("finish_reason")
            text = said.get("content") or ""
            if isinstance(text, list):  # in parts, of which some may be thinking
                text = "".join(part["text"] for part in text if part["type"] == "text")
            reply = Reply(
                text + "",
                refused=bool(said.get("refusal")) or ending == "content_filter",
                reasoned=bool(said.get("reasoning_content") or said.get("reasoning"))
                or (ending == "length" and not text.strip()),
            )
            tokens = (first.get("logprobs") or {}).get("content") or []
            read = (found.get("usage") or {}).get("prompt_tokens")
        except MALFORMED:
            raise Rejected(
                f"{self.server.address} did not answer with a chat completion."
            ) from None
        return reply, {"tokens": tokens, "cut": ending == "length", "read": read}


def _masses(request: Choose, reply: Reply, tokens: list[Json]) -> list[float]:
    """Each option's probability in the place where the reply gives one, after any thinking."""
    masses = dict.fromkeys((option.casefold() for option in request.options), 0.0)
    option, place = replies.locate_answer(request, reply) or ("", 0)
    if option and (start := "".join(t["token"] for t in tokens).rfind(reply.answer)) >= 0:
        ends = accumulate(len(token["token"]) for token in tokens)
        own = next(t for t, end in zip(tokens, ends, strict=True) if end > start + place)
        if own["token"].strip().casefold() == option.casefold():
            for entry in own["top_logprobs"]:
                if (spelling := entry["token"].strip().casefold()) in masses:
                    masses[spelling] += math.exp(entry["logprob"])
    return list(masses.values())
