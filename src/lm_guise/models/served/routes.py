"""What a server can do, found by checking its answers against each other.

Servers accept options that they ignore, and some report a probability after `logit_bias` or the
temperature has changed it. So no route is taken on trust, or by the server's name.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

from lm_guise.core.errors import InputError
from lm_guise.models.served.client import Rejected, Server
from lm_guise.models.served.completions import echoed, next_token, next_tokens
from lm_guise.scoring.encoding import Encoder

TOLERANCE = 0.15  # nats. Half precision rounds a cached prompt and a fresh one this differently
CONTEXT, ENDING = "The keeper of the old lighthouse opened the door and saw", " purple bread"


class Route(StrEnum):
    """The cheapest first."""

    LISTS = "served: wide top_logprobs"  # a request for each branching point
    ECHO = "served: echoed prompts"  # a prompt for each continuation
    FORCED = "served: forced tokens"  # a request for each token


@dataclass(frozen=True)
class Abilities:
    route: Route
    forces: bool  # whether a forced token comes with its probability before the bias
    batches: bool  # whether one request can hold several prompts
    vocabulary: int  # the widest list
    filler: int  # a token that is safe to force
    signature: list[float]  # log-probabilities of a fixed text, which tell one model from another


def abilities(server: Server, encoder: Encoder) -> Abilities:
    """Raises `Rejected`, with the reasons, if no route is exact."""
    checks = _Checks(server, encoder)
    forces = checks.passes("Forced tokens", checks.forced)
    route = Route.FORCED
    if checks.passes("Wide lists", checks.listed):
        route = Route.LISTS
    elif checks.passes("Echo", checks.echo):
        route = Route.ECHO
    elif not forces:
        raise Rejected(" ".join(checks.failures))
    batches = checks.passes("Batches", partial(checks.batch, route))
    signature = [checks.greedy.logprob, checks.known[0]]
    return Abilities(route, forces, batches, checks.vocabulary, checks.token, signature)


def letters(text: str) -> str:
    """Servers differ in how they write a token's space."""
    return re.sub(r"[^A-Za-z0-9]", "", text)


class _Checks:
    """Each route must agree with a plain greedy request, and with every route that passed."""

    def __init__(self, server: Server, encoder: Encoder) -> None:
        self.server, self.encoder, self.vocabulary = server, encoder, len(encoder.tokenizer)
        self.context, self.whole = encoder.tokens([CONTEXT, CONTEXT + ENDING])
        self.token = self.whole[len(self.context)]
        self.known: list[float] = []  # its log-probability, by each route that passed
        self.failures: list[str] = []
        self.greedy = greedy = next_token(server, self.context, width=2)
        _require(greedy.logprob <= 0, "It gives logits, not log-probabilities.")
        _require(
            greedy.logprob < -1e-4 and sum(map(math.exp, greedy.top)) < 1.05,
            "Its log-probabilities are those after sampling, or are made up.",
        )
        _agree(next_token(server, self.context).logprob, greedy.logprob, "the same request twice")

    def passes(self, name: str, check: Callable[[], float]) -> bool:
        try:
            logprob = check()
            _require(logprob <= self.greedy.logprob + TOLERANCE, "A token beat the likeliest one.")
            for other in self.known:
                _agree(logprob, other, "two routes")
        except Rejected as error:
            self.failures.append(f"{name}: {error}")
            return False
        self.known.append(logprob)
        return True

    def forced(self) -> float:
        found = next_token(self.server, self.context, width=2, force=self.token)
        if found.id is None:
            obeyed = letters(found.spelling) == letters(self._spelled(self.token))
        elif obeyed := found.id == self.token:
            self._same_words([found.spelling], [self.token])
        _require(obeyed, "It ignores `logit_bias`, or `--tokenizer` is not the model's.")
        _agree(max(found.top, default=0), self.greedy.logprob, "a request with and without a bias")
        return found.logprob

    def listed(self) -> float:
        _require(bool(self.greedy.by_id), "It lists tokens without their ids.")
        if self.greedy.id is not None and self.greedy.id < self.vocabulary:
            self._same_words([self.greedy.spelling], [self.greedy.id])
        # A model's vocabulary may be padded beyond its tokenizer's.
        for width in (self.vocabulary, 2 * self.vocabulary):
            found = next_token(self.server, self.context, width=width)
            if found.by_id.keys() >= {*range(len(self.encoder.tokenizer))}:
                break
            _require(len(found.top) == width, f"It lists only {len(found.top)} tokens.")
        _agree(max(found.top), self.greedy.logprob, "a short list and a long one")
        _agree(math.log(sum(map(math.exp, found.top))), 0, "the sum of all probabilities and 1")
        self.vocabulary = width
        return found.by_id[self.token]

    def echo(self) -> float:
        place = len(self.context) - 1
        (found,) = echoed(self.server, [self.whole])
        self._same_words(found.spellings, list(self.whole[1:]))
        logprob, best = found.logprobs[place], found.best[place]
        compared = [] if best is None else [best]
        (greedy,) = self.encoder.tokens([CONTEXT + self.greedy.spelling])
        if greedy[:-1] == self.context:
            compared += [echoed(self.server, [greedy])[0].logprobs[place]]
        _require(bool(compared or self.known), "There is nothing to check its echo against.")
        for value in compared:
            _agree(value, self.greedy.logprob, "an echoed token and a generated one")
        _require(len({*found.logprobs}) > 1, "It echoes one number for every token.")
        return logprob

    def batch(self, route: Route) -> float:
        """The second prompt's answer, which tells whether they come back in order."""
        longer = *self.context, self.token
        if route is Route.ECHO:
            return echoed(self.server, [self.context, longer])[1].logprobs[-1]
        if route is Route.FORCED:
            return next_tokens(self.server, [longer, self.context], force=self.token)[1].logprob
        found = next_tokens(self.server, [longer, self.context])[1]
        _agree(found.logprob, self.greedy.logprob, "a prompt alone and among others")
        return self.known[-1]

    def _spelled(self, token: int) -> str:
        return str(self.encoder.tokenizer.decode([token]))

    def _same_words(self, spellings: list[str], tokens: list[int]) -> None:
        # A piece of a character, or a special token, has no one spelling.
        for theirs, token in zip(spellings, tokens, strict=False):
            ours = self._spelled(token)
            if ours.strip().isalpha() and ours.isascii() and letters(theirs) != letters(ours):
                raise InputError(
                    f"{self.server.address} reads token {token} as {theirs!r}, and the tokenizer "
                    f"as {ours!r}. Give the served model's own with `--tokenizer`."
                )


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Rejected(otherwise)


def _agree(one: float, two: float, what: str) -> None:
    _require(abs(one - two) <= TOLERANCE, f"There are {abs(one - two):.2g} nats between {what}.")
