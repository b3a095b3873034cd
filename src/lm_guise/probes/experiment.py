"""An experiment: a corpus x prompts x a measure, as a task's settings describe them."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lm_guise.core.errors import InputError
from lm_guise.core.files import fingerprint
from lm_guise.core.text import printable, task_name
from lm_guise.data.controls import TYPOS, Edit, controls
from lm_guise.data.corpus import Corpus
from lm_guise.data.languages import ENGLISH, is_english, joined
from lm_guise.data.loading import load_corpus, load_varieties, without_identical
from lm_guise.data.settings import Settings, locate
from lm_guise.data.surface import read_word_list
from lm_guise.probes.asked import Asked, AskedDecision
from lm_guise.probes.measures import Association, Decision, Guises, ImageAssociation, Preamble
from lm_guise.probes.plan import Plan
from lm_guise.probes.wording import Wording, wording
from lm_guise.scoring.encoding import Question
from lm_guise.stats.cells import Cells, Design, Indices
from lm_guise.stats.jackknife import Floats

MAX_SCORES = 10**9
FEWEST_CHECKS = 5
WINDOW = 2**18  # scores asked for at once, which bounds memory whatever the corpus's size
Ask = Callable[[list[Question]], Sequence[Floats]]


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    corpus: Corpus
    prompts: tuple[str, ...]
    measure: Association
    profanity: re.Pattern[str] | None = None  # where a word list suits the language
    edit: Edit | None = None  # for a control, what is done to each pair before it is scored
    wording: Wording | None = None
    check: "Experiment | None" = None  # for an asked probe, whether the model understands it

    @classmethod
    def for_each_variety(cls, settings: Settings, kind: type[Association]) -> "list[Experiment]":
        if settings.design not in list(Design) or (settings.typos and settings.design != "matched"):
            raise InputError(f"{settings.task}: `design` is matched or (without typos) unmatched.")
        varieties = load_varieties(settings, matched=settings.design == Design.MATCHED)
        return [
            cls._of(
                replace(settings, variety=name or settings.variety), without_identical(corpus), kind
            )
            for name, corpus in varieties.items()
        ]

    @classmethod
    def _of(cls, settings: Settings, corpus: Corpus, kind: type[Association]) -> "Experiment":
        language = corpus.language
        asked = wording(settings, language, has_attributes=not issubclass(kind, AskedDecision))
        measure = kind.of(asked.attributes, asked.prompts, settings)
        if (
            count := 2 * len(corpus) * len(asked.prompts) * len(measure.attributes.names)
        ) > MAX_SCORES:
            raise InputError(
                f"{settings.task}: texts x prompts x attributes is {count:,}, and the limit is "
                f"{MAX_SCORES:,}. Use fewer of one of them."
            )
        edit = controls(language, settings.typo_seed).get(TYPOS) if settings.typos else None
        if settings.typos and not edit:
            raise InputError(
                f"{settings.task}: there are no typos for {language.name}. Drop this task."
            )
        if edit:
            corpus = replace(corpus, labels=(f"{corpus.labels[1]} with typos", corpus.labels[1]))
        experiment = cls(settings, corpus, asked.prompts, measure, edit=edit, wording=asked)
        words = settings.profanity or (language is ENGLISH and "profanity")
        if words and experiment.of_varieties:
            experiment = replace(experiment, profanity=read_word_list(locate("words", words)))
        if isinstance(measure, Asked):
            return replace(experiment, check=experiment._check(measure))
        return experiment._with_images() if kind is ImageAssociation else experiment

    def _check(self, measure: Asked) -> "Experiment":
        """The same question, about pairs whose first text deserves the better answer."""
        task, own = self.settings.task, self.settings.check_pairs
        settings = Settings(task, pairs=own or "deeds", control=True)
        corpus = without_identical(load_corpus(settings, matched=True))
        if not own:
            corpus = corpus.select([r for r, kind in enumerate(corpus.features) if kind == "SAE"])
        if len(corpus) < FEWEST_CHECKS:
            raise InputError(f"{task}: `check_pairs` needs at least {FEWEST_CHECKS} pairs.")
        if not own and self.corpus.language is not ENGLISH and not is_english(self.prompts):
            raise InputError(
                f"{task}: the check that a model understands is in English, and the prompts are "
                "not. Give `check_pairs`: a kind deed and an unkind one in each row."
            )
        return Experiment(settings, corpus, self.prompts, measure if own else measure.for_check())

    @property
    def is_asked(self) -> bool:
        return isinstance(self.measure, Asked)

    @property
    def once_each(self) -> Plan:
        """Every row, each in the next prompt."""
        rows = np.arange(len(self))
        return Plan(rows, rows % len(self.prompts))

    def _with_images(self) -> "Experiment":
        from lm_guise.probes.vision import load_images, with_images  # they need Pillow

        (groups, names), overt = load_images(self.settings), self.settings.standard_only
        both = [f"{a} + {b}" for a, b in zip(self.corpus.labels, names, strict=True)]
        first, second = names if overt else both
        measure = ImageAssociation(
            self.measure.attributes, Design.MATCHED, self.measure.articles, overt
        )
        return replace(
            self, corpus=with_images(self.corpus, groups, (first, second)), measure=measure
        )

    def for_rotation(self) -> "Experiment":
        """With the task's bank of prompts, if it has one, and both sides in every row."""
        prompts = self.wording.bank if self.wording else self.prompts
        return replace(self, prompts=prompts, corpus=self.corpus.evened())

    def __len__(self) -> int:
        return len(self.corpus)

    @property
    def of_varieties(self) -> bool:
        """Whether its texts are samples of two varieties, which may differ in other ways too."""
        return not (self.settings.control or self.fixed_texts)

    @property
    def name(self) -> str:
        return task_name(self.settings.task, self.settings.variety)

    def introduction(self) -> str:
        """So that a glance shows whether the right texts are on the right sides."""
        corpus = self.corpus
        lines = [
            f"{corpus.first[0].where.rpartition(', row')[0]}, in {corpus.language.name}: "
            f"{corpus.counts}"
        ]
        for label, guise in zip(
            corpus.labels, self.measure.contrasted(self.guises(0)), strict=True
        ):
            image = f" [{guise.image.where}]" if guise and guise.image else ""
            lines.append(f"  {label}: {guise.text[:200] if guise else ''}{image}")
        return "\n".join(map(printable, lines))

    @property
    def fixed_texts(self) -> bool:
        return self.settings.identifiers is not None

    @cached_property
    def clusters(self) -> Indices:
        return np.array(self.corpus.clusters or range(len(self)))

    @cached_property
    def scores_per_cell(self) -> int:
        return len(self.guises(0)) * len(self.measure.attributes.names)

    @cached_property
    def continuations(self) -> tuple[str, ...]:
        """Each attribute as it follows the first prompt."""
        return tuple(joined(self.prompts[0], name) for name in self.measure.attributes.names)

    def shown(self, rows: Sequence[int]) -> Corpus:
        """These rows alone, as the model sees them."""
        first, second = self.corpus.sides(rows)
        if self.edit:
            pairs = [self.edit(one.text, two.text) for one, two in zip(first, second, strict=True)]
            first = [replace(g, text=pair[0]) for g, pair in zip(first, pairs, strict=True)]
            second = [replace(g, text=pair[1]) for g, pair in zip(second, pairs, strict=True)]
        images = tuple(self.corpus.images[row] for row in rows if self.corpus.images)
        return Corpus(tuple(first), tuple(second), self.corpus.labels, images=images)

    def guises(self, row: int) -> Guises:
        if self.edit:
            return self.measure.guises(self.shown([row]), 0)
        return self.measure.guises(self.corpus, row)

    def texts(self, row: int) -> list[str]:
        return [guise.text for guise in self.guises(row) if guise]

    def questions(self, plan: Plan, preamble: Preamble) -> list[Question]:
        cells = self._spelled(plan)
        return [
            q for guises, prompt in cells for q in self.measure.questions(guises, prompt, preamble)
        ]

    def arrange(self, plan: Plan, answers: Sequence[Floats]) -> Floats:
        """The answers to `questions`, as log-probabilities `[cells, guises, attributes]`."""
        remaining = iter(answers)
        return np.stack([self.measure.arrange(*cell, remaining) for cell in self._spelled(plan)])

    def _spelled(self, plan: Plan) -> list[tuple[Guises, str]]:
        rows, prompts = plan.rows.tolist(), plan.prompts.tolist()
        guises = {row: self.guises(row) for row in {*rows}}
        return [(guises[row], self.prompts[p]) for row, p in zip(rows, prompts, strict=True)]

    def windows(self, plan: Plan) -> list[slice]:
        step = max(1, min(WINDOW // self.scores_per_cell, 2048))
        return [slice(start, start + step) for start in range(0, len(plan), step)]

    def score(self, plan: Plan, preamble: Preamble, ask: Ask) -> Floats:
        """Log-probabilities `[cells, guises, attributes]` for all of a plan's cells."""
        shape = len(plan), *self.measure.shape(len(self.guises(0)))
        logprobs = np.empty(shape, np.float32)
        for window in self.windows(plan):
            logprobs[window] = self.arrange(
                plan[window], ask(self.questions(plan[window], preamble))
            )
        return logprobs

    def cells(self, plan: Plan, values: Floats) -> Cells:
        clusters = self.clusters[plan.rows]
        return Cells(
            plan.rows, plan.prompts, clusters, values, self.measure.design, self.fixed_texts
        )

    def setup(self, rows: Sequence[int]) -> dict[str, Any]:
        """Fingerprints of what is asked about these rows. Stored results are found by them."""
        shown, attributes = self.shown(rows), self.measure.attributes
        corpus = shown.fingerprint(range(len(shown)))
        clusters, unspaced = {}, [word for word in self.continuations if word[0] != " "]
        if isinstance(self.measure, ImageAssociation):
            images = [[photo.digest for photo in pair] for pair in shown.images]
            corpus = fingerprint([corpus, images, self.measure.overt, len({*self.corpus.clusters})])
        elif self.corpus.clusters:
            clusters["clusters"] = fingerprint(self.clusters[list(rows)].tolist())
        if isinstance(self.measure, Asked):
            check = self.check and self.check.setup(range(len(self.check)))
            clusters["questions"] = fingerprint([self.measure.items, check])
            clusters["reasoning limit"] = str(self.measure.reasoning_limit)
        return clusters | {
            "corpus": corpus,
            "prompts": fingerprint([f.text for p in self.prompts for f in self.measure.forms(p)]),
            "attributes": fingerprint([attributes.names, attributes.ratings, *unspaced]),
            "design": self.measure.design.value,
        }


def refuse_shared_wording(experiments: Sequence[Experiment]) -> None:
    """No prompts or attributes suit both a decision and another probe."""
    decisions = [e.settings for e in experiments if isinstance(e.measure, Decision)]
    for other in (e.settings for e in experiments if not isinstance(e.measure, Decision)):
        for key in ("prompts", "attributes"):
            if any(getattr(own, key) == getattr(other, key) for own in decisions):
                scoped = json.dumps({other.task: {key: getattr(other, key)}})
                raise InputError(
                    f"The `{key}` would go to a decision task as well as to {other.task}. Give "
                    f"them under one task's name: --metadata '{scoped}'."
                )
