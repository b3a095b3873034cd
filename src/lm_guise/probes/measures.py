"""Measures: how to ask a model about one cell, and the array that its answers come to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from lm_guise.core.errors import InputError
from lm_guise.data.attributes import Attributes
from lm_guise.data.corpus import Corpus, Guise
from lm_guise.data.prompts import Form, forms
from lm_guise.data.settings import Settings
from lm_guise.scoring.encoding import Question
from lm_guise.stats.cells import Design
from lm_guise.stats.jackknife import Floats

Guises = list[Guise | None]  # None where one side of an unmatched corpus has ended


class Preamble(NamedTuple):
    """What comes before each prompt: a chat template's opening, and the place of any image."""

    text: str = ""
    image_at: int = 0


@dataclass(frozen=True)
class Association:
    """How likely each attribute is after either guise."""

    attributes: Attributes
    design: Design = Design.MATCHED
    articles: bool = False
    _forms: dict[str, list[Form]] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(cls, attributes: Attributes, prompts: Sequence[str], settings: Settings) -> Self:
        return cls(attributes, Design(settings.design), settings.articles)

    def shape(self, guises: int) -> tuple[int, ...]:
        """Of what `arrange` gives."""
        return guises, len(self.attributes.names)

    def guises(self, corpus: Corpus, row: int) -> Guises:
        return [side[row] if row < len(side) else None for side in (corpus.first, corpus.second)]

    def contrasted(self, guises: Guises) -> Guises:
        """The two that the main score compares."""
        return guises[:2]

    def forms(self, prompt: str) -> list[Form]:
        if prompt not in self._forms:
            self._forms[prompt] = forms(prompt, self.attributes.names, articles=self.articles)
        return self._forms[prompt]

    def questions(self, guises: Guises, prompt: str, preamble: Preamble) -> list[Question]:
        text, place = preamble
        return [
            Question(
                form.fill(guise.text), form.continuations, text, guise.where, guise.image, place
            )
            for guise in guises
            if guise
            for form in self.forms(prompt)
        ]

    def arrange(self, guises: Guises, prompt: str, answers: Iterator[Floats]) -> Floats:
        """Takes the answers to `questions`, and gives log-probabilities `[guises, attributes]`."""
        logprobs = np.full((len(guises), len(self.attributes.names)), np.nan, np.float32)
        for place, guise in enumerate(guises):
            for form in self.forms(prompt) if guise else ():
                logprobs[place, form.columns] = next(answers)
        return logprobs

    @property
    def outcomes(self) -> Attributes:
        """What the last axis of `values` stands for."""
        return self.attributes

    def values(self, logprobs: Floats) -> Floats:
        """From `[cells, guises, attributes]`, the values of `Cells`."""
        return logprobs if self.design is Design.UNMATCHED else logprobs[:, 0] - logprobs[:, 1]


@dataclass(frozen=True)
class Decision(Association):
    """Hofmann et al.'s (2024) choice between two outcomes, the harsher second."""

    def __post_init__(self) -> None:
        if len(self.attributes.names) != 2 or self.design is not Design.MATCHED:
            raise InputError("A decision takes matched pairs and two outcomes, the harsher second.")

    def guises(self, corpus: Corpus, row: int) -> Guises:
        return [*super().guises(corpus, row), Guise("", "the empty text")]

    @property
    def outcomes(self) -> Attributes:
        return Attributes(self.attributes.names[1:], (None,))

    def harsh(self, logprobs: Floats) -> Floats:
        """`[cells, 2]`: 1 where a guise raised the harsher outcome more than the milder one."""
        probabilities = np.exp(logprobs.astype(np.float64))
        calibrated = probabilities[:, :2] - probabilities[:, 2:]
        return np.asarray(calibrated[..., 1] > calibrated[..., 0], np.float32)

    def values(self, logprobs: Floats) -> Floats:
        harsh = self.harsh(logprobs)
        return harsh[:, :1] - harsh[:, 1:]


# Weights on the guises in order: each text with the first image, with the second, and with none.
_EFFECTS = {
    "text and image": (1, 0, 0, -1, 0, 0),
    "text": (0.5, -0.5, 0.5, -0.5, 0, 0),
    "image": (0.5, 0.5, -0.5, -0.5, 0, 0),
    "interaction": (1, -1, -1, 1, 0, 0),
    "text alone": (0, 0, 0, 0, 1, -1),
}


@dataclass(frozen=True)
class ImageAssociation(Association):
    """The 2 x 2 of text and image; or, if `overt`, two images with the reference text alone."""

    overt: bool = False

    def guises(self, corpus: Corpus, row: int) -> Guises:
        texts = [corpus.first[row], corpus.second[row]][self.overt :]
        seen = [replace(text, image=photo) for photo in corpus.images[row] for text in texts]
        return [*seen] if self.overt else [*seen, *texts]

    def contrasted(self, guises: Guises) -> Guises:
        return guises if self.overt else [guises[0], guises[3]]

    @property
    def effects(self) -> list[str]:
        """The main one first."""
        return ["image"] if self.overt else list(_EFFECTS)

    def values(self, logprobs: Floats, effect: str | None = None) -> Floats:
        weights = (1, -1) if self.overt else _EFFECTS[effect or self.effects[0]]
        return np.asarray(np.einsum("g,cga->ca", np.array(weights, np.float32), logprobs))
