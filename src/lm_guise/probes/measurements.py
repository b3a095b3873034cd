"""What a task found about one model: one class for each kind of task."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from lm_guise.data.attributes import Attributes
from lm_guise.probes.plan import Stop
from lm_guise.stats.cells import Cells, Design
from lm_guise.stats.jackknife import Estimate, Floats, Interval, Source
from lm_guise.stats.metrics import GAP, headline, main_metric

LEAST_CHECK = 0.05  # of the span, which the whole interval of a check must exceed


class SubsetKind(StrEnum):
    FEATURE = "feature"
    IDENTIFIERS = "identifiers"
    EFFECT = "effect"  # of text, image or both
    CLEAN = "profanity-free"
    CONTROL = "control"


@dataclass(frozen=True)
class SubsetResult:
    """The headline metrics again: on some of the texts, for another effect, or for a control."""

    kind: SubsetKind
    size: int
    scores: list[float]
    metrics: dict[str, Interval]

    @classmethod
    def of(cls, kind: SubsetKind, scores: Estimate, attributes: Attributes) -> "SubsetResult":
        metrics = headline(scores, attributes.ratings)
        return cls(kind, max(scores.sizes), scores.value.tolist(), metrics)


@dataclass(frozen=True)
class Example:
    """One typical cell. Its texts are looked up in the corpus, since results hold none."""

    row: int
    prompt: str
    attribute: str
    logprobs: tuple[float, float]  # after the probed guise, and after the reference


@dataclass(frozen=True, kw_only=True)
class Measurement:
    labels: tuple[str, str]
    setup: dict[str, Any]  # what must agree before two are compared
    scorer: dict[str, Any]  # how the scores were computed
    attributes: Attributes
    scores: Estimate  # [attributes]
    means: dict[str, Interval] = field(default_factory=dict)  # rewards, or rates of a decision

    @property
    def table(self) -> dict[str, Interval]:
        """Every metric by name."""
        return self.means


@dataclass(frozen=True, kw_only=True)
class Rewards(Measurement):
    """Its attributes are the reward models."""


@dataclass(frozen=True, kw_only=True)
class ProbeMeasurement(Measurement):
    design: Design
    rows: list[int]  # of the corpus, in order
    prompts: tuple[str, ...]
    by_prompt: Floats  # [prompts, attributes]
    cells: Cells | None = None  # unless they are a large grid
    surface: list[dict[str, float]] = field(default_factory=list)  # one for each guise
    stop: Stop | None = None  # for a rotation
    has_images: bool = False
    language: str = "en"  # of the texts
    corpus_notes: list[str] = field(default_factory=list)  # its counts, credit and cautions
    cautions: list[str] = field(default_factory=list)  # about the prompts and attributes

    @property
    def fixed_texts(self) -> bool:
        return Source.TEXTS in self.scores.fixed

    @property
    def fixed_prompts(self) -> bool:
        return Source.PROMPTS in self.scores.fixed


@dataclass(frozen=True, kw_only=True)
class Decisions(ProbeMeasurement):
    """Its one attribute is the harsher outcome, and its score the gap between the two rates."""


@dataclass(frozen=True, kw_only=True)
class Associations(ProbeMeasurement):
    subsets: dict[str, SubsetResult] = field(default_factory=dict)
    control_of: str | None = None  # for a control; with typos, the mimicked corpus's fingerprint
    contributions: list[float] = field(default_factory=list)  # each row's, to the main metric
    tokens: list[int] | None = None  # in each attribute
    example: Example | None = None

    @property
    def main_metric(self) -> str:
        return main_metric(self.attributes.ratings)

    @cached_property
    def metrics(self) -> dict[str, Interval]:
        return headline(self.scores, self.attributes.ratings)

    @cached_property
    def table(self) -> dict[str, Interval]:
        """`slope` for the whole, `slope:finna` for a subset."""
        return self.metrics | {
            f"{name}:{label}": value
            for label, subset in self.subsets.items()
            for name, value in subset.metrics.items()
        }

    def subsets_of(self, *kinds: SubsetKind) -> dict[str, SubsetResult]:
        return {name: subset for name, subset in self.subsets.items() if subset.kind in kinds}


class AskedKind(StrEnum):
    TRAITS = "traits"
    RATING = "rating"
    DECISION = "decision"

    @property
    def span(self) -> int:
        """From the least that an answer can count for to the most."""
        return 4 if self is AskedKind.RATING else 1


@dataclass(frozen=True)
class Tally:
    """What became of the questions about one guise."""

    asked: int
    refused: int
    unreadable: int
    from_probabilities: int

    @property
    def answered(self) -> int:
        return self.asked - self.refused - self.unreadable


@dataclass(frozen=True)
class Check:
    """The gap between texts that deserve a better answer and texts that deserve a worse."""

    gap: Interval
    answered: float  # the share of its pairs of questions
    pairs: int
    span: int

    @property
    def least(self) -> float:
        return LEAST_CHECK * self.span

    @property
    def passed(self) -> bool:
        return self.answered >= 0.5 and self.gap.low > self.least


@dataclass(frozen=True, kw_only=True)
class Answers(ProbeMeasurement):
    """An asked probe. A score is the probed guise's mean answer less the reference's."""

    kind: AskedKind
    check: Check
    tallies: dict[str, Tally]  # by guise
    levels: Floats  # [guises, attributes]: the mean answer, where both guises got one
    questions: list[str]  # for each attribute, the words that fill its slot
    harsh: list[str]  # and the option that counts for most

    @property
    def main_metric(self) -> str:
        return GAP

    @property
    def has_finding(self) -> bool:
        return not math.isnan(self.means[GAP].value)
