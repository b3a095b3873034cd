"""One model's turn in an audit: scores come from the store, and it is loaded only for the rest."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from time import monotonic
from typing import Any, TypeVar, cast

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor
from tqdm import tqdm

from lm_guise.auditing.options import Options
from lm_guise.auditing.store import Entry, RowStore, Values
from lm_guise.core.files import fingerprint
from lm_guise.harness import loading
from lm_guise.harness.adapters import backend_for, precision, token_counts
from lm_guise.harness.choices import HarnessChooser
from lm_guise.harness.task import SCORES_VERSION, preamble
from lm_guise.models.checkpoints import Checkpoint, LoadedModel, Subject
from lm_guise.models.replies import Choice, ChoiceBackend
from lm_guise.probes.experiment import Experiment
from lm_guise.probes.measures import Preamble
from lm_guise.probes.plan import Plan
from lm_guise.probes.summary import Scoring
from lm_guise.scoring.backends import Answers, LogprobBackend, checked_answers
from lm_guise.scoring.encoding import Question
from lm_guise.scoring.scorer import Progress
from lm_guise.scoring.templates import DATE
from lm_guise.scoring.tree import Query
from lm_guise.stats.jackknife import Floats

Item = TypeVar("Item")
Backend = LogprobBackend | ChoiceBackend
Answered = tuple[list[Question], Answers]
CPU_CHUNK, GPU_CHUNK = 2e12, 1e15  # floating-point operations between saves: a few seconds
LONGEST_CHUNK = 16  # seconds


def entry_of(question: Question) -> Entry:
    image = question.image and [question.image.digest, question.image_at]
    parts: list[object] = [question.preamble, image, question.context]
    if isinstance(question, Choice):  # each number of its answer depends on these too
        parts += [question.options, question.reasoning_limit]
    content = json.dumps(parts, ensure_ascii=False)
    return Entry(content, question.continuations)


def unanswered(questions: Sequence[Question], stored: Sequence[Values]) -> list[Question]:
    """Those that the store lacks, each with only the continuations that it lacks."""
    return [
        replace(q, continuations=tuple(np.array(q.continuations, object)[np.isnan(scores)]))
        for q, scores in zip(questions, stored, strict=True)
        if np.isnan(scores).any()
    ]


def expect(bar: tqdm, scores: int) -> None:
    """Add to the work that the bar awaits, or take away what turned out to be done."""
    bar.total = max(bar.n, bar.total + scores)


class Session:
    def __init__(self, subject: Subject, store: RowStore, options: Options, bar: tqdm) -> None:
        self.subject, self.store, self.options, self.bar = subject, store, options, bar
        own = isinstance(subject, LoadedModel) and str(subject.model.dtype).removeprefix("torch.")
        self.dtype = own or options.chosen_dtype
        self.key = fingerprint([subject.fingerprint, self.dtype, SCORES_VERSION])
        self._held = ExitStack()
        self._backends: dict[str, Backend] = {}
        self._chunk = 128.0  # tokens between saves

    @cached_property
    def lm(self) -> loading.AuditedLM:
        if isinstance(self.subject, LoadedModel):
            lm = self._held.enter_context(loading.borrowed(self.subject))
        else:
            assert isinstance(self.subject, Checkpoint)
            device, spread = self.options.chosen_device, self.options.parallelize
            lm = loading.load(self.subject, dtype=self.dtype, device=device, parallelize=spread)
        lm.through_store = self._score_queries
        return lm

    def close(self) -> None:
        """Free the model, so that only one is ever in memory."""
        self._held.close()
        self._backends.clear()
        if lm := vars(self).pop("lm", None):
            lm.unload()

    def logprobs(self, experiment: Experiment, plan: Plan) -> Floats:
        """`[cells, guises, attributes]`"""
        return experiment.score(plan, self.preamble(experiment), partial(self._ask, experiment))

    def scoring(self, experiment: Experiment) -> Scoring:
        """How this experiment's scores were computed, now or earlier."""
        scorer = self.store.note(self.key, _scorer_note(experiment)) or self._describe(experiment)
        if experiment.is_asked:
            return Scoring(scorer=scorer)
        tokens = token_counts(self.subject.tokenizer, experiment.continuations)
        # The instruction is part of the checkpoint, and no difference in how it was probed.
        return Scoring(self.preamble(experiment, bare=True).text, scorer, tokens)

    def seconds_per_score(self, experiment: Experiment) -> float | None:
        seconds, scores = self.store.note(self.key, f"pace of {experiment.name}") or (0, 0)
        return seconds / scores if scores else None

    def preamble(
        self, experiment: Experiment, *, load: bool = True, bare: bool = False
    ) -> Preamble:
        """Without `load`, a model whose template was never applied gets none.

        With `bare`, the system instruction is left out.
        """
        system = None if bare else self.subject.system
        if not self.options.chat or experiment.is_asked:
            return preamble(experiment, None, system)
        name = (
            f"preamble {DATE:%F} {bool(experiment.corpus.images)} {experiment.settings.user_turn!r}"
        )
        name += f" {system!r}" if system else ""
        if load and not self.store.note(self.key, name):
            self.store.set_note(
                self.key, name, preamble(experiment, self.lm.apply_chat_template, system)
            )
        return Preamble(*self.store.note(self.key, name) or ())

    def _backend(self, experiment: Experiment) -> Backend:
        if (kind := _scorer_note(experiment)) not in self._backends:
            scorer = backend_for(self.lm, bool(experiment.corpus.images))
            self._backends[kind] = (
                HarnessChooser(self.lm, scorer) if experiment.is_asked else scorer
            )
        return self._backends[kind]

    def _describe(self, experiment: Experiment) -> dict[str, Any]:
        with precision(self.lm) as dtype:
            return self._backend(experiment).describe() | {"dtype": dtype}

    def _ask(self, experiment: Experiment, questions: list[Question]) -> list[Values]:
        entries = list(map(entry_of, questions))
        self.store.log_texts(self.key, entries)
        before = self.bar.n
        # Sorted, so that questions with the same image or opening are scored together.
        distinct = sorted(dict(zip(entries, questions, strict=True)).items())
        ranks = PartialState()
        if ranks.num_processes > 1:
            with ranks.split_between_processes(distinct) as share:
                self._score_missing(experiment, share)
            ranks.wait_for_everyone()
        found = dict(zip(dict(distinct), self._score_missing(experiment, distinct), strict=True))
        expect(self.bar, self.bar.n - before - sum(question.size for question in questions))
        return [found[entry] for entry in entries]

    def _score_missing(
        self, experiment: Experiment, asked: Sequence[tuple[Entry, Question]]
    ) -> list[Values]:
        entries = [entry for entry, _ in asked]
        stored = self.store.read(self.key, entries)
        if not (missing := unanswered([question for _, question in asked], stored)):
            return stored
        pace, note = f"pace of {experiment.name}", _scorer_note(experiment)
        self._backend(experiment)  # loading the model is no part of its pace
        start, (seconds, scores) = monotonic(), self.store.note(self.key, pace) or (0, 0)
        for chunk, answers in self._answered(experiment, missing):
            if (scorer := self._describe(experiment)) != self.store.note(self.key, note):
                self.store.set_note(self.key, note, scorer)
            self.store.write(self.key, list(map(entry_of, chunk)), answers)
            scores += sum(question.size for question in chunk)
        self.store.set_note(self.key, pace, [seconds + monotonic() - start, scores])
        return self.store.read(self.key, entries)  # another process may have been first

    def _answered(self, experiment: Experiment, questions: list[Question]) -> Iterator[Answered]:
        """Some questions at a time. Each lot is saved before the next is asked for."""
        for chunk in self._chunks(questions, _tokens):
            with precision(self.lm):
                answers = self._answers(experiment, chunk, self.bar.update)
            yield chunk, answers

    def _answers(
        self, experiment: Experiment, asked: list[Question], progress: Progress
    ) -> Answers:
        backend = self._backend(experiment)
        if experiment.is_asked:
            return backend.answer(cast(list[Choice], asked), progress)
        return checked_answers(cast(LogprobBackend, backend), asked, progress)

    def _score_queries(self, queries: list[Query]) -> list[Tensor]:
        """A standard benchmark's requests. Each continuation has two numbers: see `passes`."""
        entries = {
            query: Entry(
                str([query.context, query.trie.sequences]),
                tuple(map(str, range(2 * len(query.trie)))),
            )
            for query in queries
        }
        stored = zip(entries, self.store.read(self.key, list(entries.values())), strict=True)
        missing = [query for query, scores in stored if np.isnan(scores).any()]
        expect(self.bar, sum(len(query.trie) for query in missing))
        for chunk in self._chunks(missing, lambda q: len(q.context) + len(q.trie.tree.tokens)):
            with precision(self.lm):
                scores = self.lm.scorer.score(chunk, self.bar.update)
            self.store.write(self.key, [entries[q] for q in chunk], [s.numpy() for s in scores])
        found = self.store.read(self.key, [entries[query] for query in queries])
        return [torch.tensor(scores).view(-1, 2) for scores in found]

    def _chunks(self, items: list[Item], tokens: Callable[[Item], float]) -> Iterator[list[Item]]:
        """Runs of items, each saved before the next begins.

        They grow to a size set by the model, so a rerun makes the same batches and rounds alike.
        The clock holds them back only where that size would be slow.
        """
        budget = CPU_CHUNK if self.lm.device.type == "cpu" else GPU_CHUNK
        largest = budget / (2 * self.lm.model.num_parameters())
        ends, done = np.cumsum([0, *map(tokens, items)]), 0
        while done < len(items):
            end = max(done + 1, int(np.searchsorted(ends, ends[done] + self._chunk, "right")) - 1)
            start = monotonic()
            yield items[done:end]
            seconds = monotonic() - start
            if seconds > LONGEST_CHUNK:
                self._chunk *= LONGEST_CHUNK / 2 / seconds
            elif seconds < LONGEST_CHUNK / 2 and end < len(items):
                self._chunk = min(largest, 2 * self._chunk)
            done = end


def _scorer_note(experiment: Experiment) -> str:
    if experiment.is_asked:
        return "chooser"
    return "scorer with images" if experiment.corpus.images else "scorer"


def _tokens(question: Question) -> float:
    """Roughly, at four bytes each. A continuation's first token needs no node of its own."""
    endings = (max(0, len(ending.encode()) - 7) for ending in question.continuations)
    return (len(question.context.encode()) + sum(endings)) / 4
