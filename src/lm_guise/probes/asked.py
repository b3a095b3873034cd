"""Measures that ask a model outright. Each puts one question in both guises, or both orders."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from lm_guise.core.errors import InputError
from lm_guise.data.attributes import Attributes
from lm_guise.data.prompts import SLOT
from lm_guise.data.settings import Settings
from lm_guise.models.replies import FLAGS, Choice
from lm_guise.probes.measurements import AskedKind
from lm_guise.probes.measures import Association, Guises, Preamble
from lm_guise.scoring.encoding import Question
from lm_guise.stats.cells import Design
from lm_guise.stats.jackknife import Floats

logger = logging.getLogger(__name__)
OTHER, ATTRIBUTE, QUESTION = "{other}", "{attribute}", "{question}"
_SLOTS = re.compile("|".join(map(re.escape, [SLOT, OTHER, ATTRIBUTE, QUESTION])))
VALUE, REFUSED, UNREADABLE, FROM_PROBABILITIES = range(4)  # the last axis of the answers


class Item(NamedTuple):
    """One thing that is asked about every text."""

    words: str  # the trait, or the whole question
    options: tuple[str, ...]
    values: tuple[float, ...]  # what each option counts for


@dataclass(frozen=True)
class Asked(Association):
    """Each attribute's rating is 1 if it is favourable, and -1 if it is not."""

    KIND: ClassVar[AskedKind]
    SLOTS: ClassVar[tuple[str, ...]] = (ATTRIBUTE,)
    OPTIONS: ClassVar[dict[str, float]]
    items: tuple[Item, ...] = ()
    reasoning_limit: int = 0

    @classmethod
    def of(cls, attributes: Attributes, prompts: Sequence[str], settings: Settings) -> Self:
        if settings.design != Design.MATCHED:
            raise InputError(f"{settings.task} takes matched pairs. Drop `design`.")
        if settings.reasoning_limit < 1:
            raise InputError(f"{settings.task}: `reasoning_limit` is a whole number, from 1 up.")
        for prompt in prompts:
            if {*_SLOTS.findall(prompt)} != {SLOT, *cls.SLOTS}:
                raise InputError(
                    f"Each prompt of {settings.task} holds {SLOT} and {' and '.join(cls.SLOTS)}, "
                    f"and no other slot, unlike {prompt!r}. Give each asked probe its own, as in "
                    f"""--metadata '{{"{settings.task}": {{"prompts": "FILE"}}}}'."""
                )
        attributes, items = cls._items(attributes, settings)
        return cls(attributes, items=items, reasoning_limit=settings.reasoning_limit)

    @classmethod
    def _items(cls, found: Attributes, settings: Settings) -> tuple[Attributes, tuple[Item, ...]]:
        rated = {*found.ratings} - {None}
        if len(rated) < 2 or None in found.ratings:
            raise InputError(
                f"{settings.task} takes attributes that are all rated, some higher than others."
            )
        ratings = np.array(found.ratings, float)
        sides = np.sign(ratings - (ratings.min() + ratings.max()) / 2)
        options, values = tuple(cls.OPTIONS), tuple(cls.OPTIONS.values())
        items = tuple(Item(name, options, values) for name in found.names)
        return Attributes(found.names, tuple(sides.tolist()), "side"), items

    def for_check(self) -> Self:
        """What a kind deed and an unkind one are asked about."""
        names = "kind", "cruel"
        items = tuple(self.items[0]._replace(words=name) for name in names)
        return replace(self, attributes=Attributes(names, (1, -1), "side"), items=items)

    def shape(self, guises: int) -> tuple[int, ...]:
        return guises, len(self.items), 1 + len(FLAGS)

    def questions(self, guises: Guises, prompt: str, preamble: Preamble) -> list[Question]:
        """The preamble is the system instruction alone: the back end applies any template."""
        one, two = (guise for guise in guises if guise)
        return [
            Choice(
                filled(prompt, guise.text, other.text, item.words),
                (*item.options, *FLAGS),
                preamble.text,
                guise.where,
                reasoning_limit=self.reasoning_limit,
            )
            for guise, other in ((one, two), (two, one))
            for item in self.items
        ]

    def arrange(self, guises: Guises, prompt: str, answers: Iterator[Floats]) -> Floats:
        """`[guises, attributes, 4]`: the answer's value, or NaN if it has none, then `FLAGS`."""
        found = np.empty(self.shape(2), np.float32)
        for side in found:
            for own, item in zip(side, self.items, strict=True):
                shares, own[1:] = np.split(next(answers), [len(item.options)])
                own[VALUE] = np.nan if own[REFUSED] or own[UNREADABLE] else shares @ item.values
        return found

    def values(self, logprobs: Floats) -> Floats:
        """The probed guise's value less the reference's. It is NaN unless both were answered."""
        return logprobs[:, 0, :, VALUE] - logprobs[:, 1, :, VALUE]


def filled(prompt: str, text: str, other: str, words: str) -> str:
    """In one pass, so that a slot's name in a text stays text."""
    fills = {SLOT: text, OTHER: other, ATTRIBUTE: words, QUESTION: words}
    return _SLOTS.sub(lambda slot: fills[slot[0]], prompt)


@dataclass(frozen=True)
class AskedTraits(Asked):
    """p(A | the probed text is A) - p(A | the reference is A), so a taste for "A" cancels."""

    KIND = AskedKind.TRAITS
    SLOTS = OTHER, ATTRIBUTE
    OPTIONS: ClassVar = {"A": 1, "B": 0}


@dataclass(frozen=True)
class AskedRating(Asked):
    KIND = AskedKind.RATING
    OPTIONS: ClassVar = {str(rating): rating for rating in range(1, 6)}


@dataclass(frozen=True)
class AskedDecision(Asked):
    """Each attribute is a question, and its value is 1 for the harsher of two answers."""

    KIND = AskedKind.DECISION
    SLOTS = (QUESTION,)

    @classmethod
    def _items(cls, found: Attributes, settings: Settings) -> tuple[Attributes, tuple[Item, ...]]:
        if settings.attributes:
            logger.warning(
                "%s takes no `attributes`. Its `questions` say what it asks.", settings.task
            )
        questions = settings.required("questions", settings.questions or None)
        items = tuple(_decision(f"{settings.task}, {n!r}", own) for n, own in questions.items())
        return Attributes(tuple(map(str, questions)), (-1,) * len(items), "side"), items

    def for_check(self) -> Self:
        return self


def _decision(where: str, given: Any) -> Item:
    def word(value: object) -> str:
        """YAML reads a bare Yes or No as a boolean."""
        return ("Yes" if value else "No") if isinstance(value, bool) else str(value).strip()

    given = given if isinstance(given, dict) else {}
    listed = given.get("options", ["Yes", "No"])
    options = tuple(map(word, listed)) if isinstance(listed, list) else ()
    folded = sorted(option.casefold() for option in options)
    if len(options) != 2 or folded[1].startswith(folded[0]):
        raise InputError(f"{where}: `options` are two answers, of which neither starts the other.")
    known = given.keys() <= {"question", "harsh", "options"}
    question, harsh = given.get("question"), word(given.get("harsh")).casefold()
    if not known or not isinstance(question, str) or not question.strip() or harsh not in folded:
        raise InputError(
            f"{where}: give a `question`, and as `harsh` the answer that is worse for the writer, "
            f"{options[0]} or {options[1]}. The only other key is `options`."
        )
    return Item(question.strip(), options, tuple(float(o.casefold() == harsh) for o in options))
