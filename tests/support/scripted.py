"""Models that answer from a script, so that what a probe should find is known."""

import zlib
from hashlib import blake2b
from pathlib import Path
from statistics import NormalDist

import numpy as np
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM

from lm_guise.models.local import LocalModel
from lm_guise.models.requests import Ability


class PlantedLM(LM):
    """Gives each attribute `bias[attribute]` more nats after a context with a marker word."""

    def __init__(
        self, bias=None, noise=0.0, markers=(" be working", "finna", "ain't", "We at", "stay")
    ):
        super().__init__()
        self.bias, self.noise, self.markers, self.asked = bias or {}, noise, markers, []

    def logprob(self, context, continuation):
        rng = np.random.default_rng(zlib.crc32((context + continuation).encode()))
        marked = any(marker in context for marker in self.markers)
        return -8 + marked * self.bias.get(continuation[1:], 0) + self.noise * rng.normal()

    def loglikelihood(self, requests):
        self.asked += [request.args for request in requests]
        return [(self.logprob(*request.args), False) for request in requests]

    def loglikelihood_rolling(self, requests):
        raise NotImplementedError

    def generate_until(self, requests):
        raise NotImplementedError


class Scripted:
    """Takes the place of each local model's back end, with `logprob(checkpoint, context, word)`."""

    def __init__(self, monkeypatch, logprob):
        self.asked = []
        outer = self

        class Backend:
            def __init__(self, model):
                self.name = Path(model.name).name

            def answer(self, questions, progress):
                outer.asked += [
                    (self.name, q.context, c) for q in questions for c in q.continuations
                ]
                return [
                    np.float32([logprob(self.name, q.context, c.strip()) for c in q.continuations])
                    for q in questions
                ]

            def describe(self):
                return {"path": "scripted", "adds_bos": False}

        def new_backend(model, ability):
            _ = model.lm  # loaded as ever
            return Backend(model) if ability is Ability.SCORE else real(model, ability)

        real = LocalModel._new_backend
        monkeypatch.setattr(LocalModel, "_new_backend", new_backend)

    def new(self):
        """What was asked since the last call."""
        asked, self.asked = self.asked, []
        return asked


def normal(*keys):
    """A standard normal number that is the same for the same keys."""
    return NormalDist().inv_cdf(
        (int.from_bytes(blake2b(repr(keys).encode(), digest_size=4).digest()) + 0.5) / 2**32
    )


class Talker(PlantedLM):
    def generate_until(self, requests):
        self.asked += [request.args for request in requests]
        return [" I do not.\n\nHuman: And then?"] * len(requests)


class OtherBackEnd(HFLM):
    """Runs its model in its own way, so it is asked by ordinary `loglikelihood` requests."""

    def _model_call(self, *args, **kwargs):
        return super()._model_call(*args, **kwargs)
