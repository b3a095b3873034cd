"""Any model, with a store round it: it is loaded and asked only for what the store lacks."""

from collections import Counter
from collections.abc import Sequence
from time import monotonic
from typing import Any

from accelerate import PartialState
from tqdm import tqdm

from lm_guise.auditing.store import Key, RowStore, StoredNotes
from lm_guise.models.model import Model
from lm_guise.models.requests import Ability, Answer, Request, by_need
from lm_guise.scoring.scorer import Progress


def expect(bar: tqdm, scores: int) -> None:
    """Add to the work that the bar awaits, or take away what turned out to be done."""
    bar.total = max(bar.n, bar.total + scores)


class StoredModel(Model):
    def __init__(self, model: Model, store: RowStore, bar: tqdm) -> None:
        super().__init__(model.name, model.system, in_chat=model.in_chat)
        self.model, self.store, self.bar = model, store, bar
        self.notes = model.notes = StoredNotes(store, model.key)
        self.task = ""  # whose pace the time spent is added to

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def seconds_per_score(self) -> float | None:
        seconds, scores = self.notes.get(f"pace of {self.task}") or (0, 0)
        return seconds / scores if scores else None

    def describe(self, ability: Ability) -> dict[str, Any]:
        """How its answers were computed, now or earlier."""
        return self.notes.get(ability) or self.model.describe(ability)

    def close(self) -> None:
        self.model.close()

    def answer(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        """Every rank asks for the same, and they divide what is missing."""
        ranks, before = PartialState(), self.bar.n
        if ranks.num_processes > 1:
            with ranks.split_between_processes(list(_distinct(requests).values())) as share:
                self.answer_alone(share)
            ranks.wait_for_everyone()
        answers = self.answer_alone(requests)
        expect(self.bar, self.bar.n - before - sum(request.size for request in requests))
        return answers

    def answer_alone(self, requests: Sequence[Request]) -> list[Answer]:
        keys, name = list(map(_key, requests)), self.model.key
        self.store.log_texts(name, keys)
        for ability in by_need(requests):
            self.model.recognise(ability)
        missing = self.missing(requests)
        for ability, places in by_need(missing).items():
            self.model.backend(ability)  # loading the model is no part of its pace
            start, pace = monotonic(), f"pace of {self.task}"
            for lot, answers in self.model.lots([missing[p] for p in places], self.bar.update):
                if (scorer := self.model.describe(ability)) != self.notes.get(ability):
                    self.notes[ability] = scorer
                self.store.write(name, list(map(_key, lot)), answers)
            seconds, scores = self.notes.get(pace) or (0, 0)
            scores += sum(missing[place].size for place in places)
            self.notes[pace] = [seconds + monotonic() - start, scores]
        return self.store.read(name, keys)  # another process may have been first

    def missing(self, requests: Sequence[Request]) -> list[Request]:
        """What the store lacks of these, each once."""
        distinct = _distinct(requests)
        stored = self.store.read(self.model.key, list(distinct))
        lacking = (own.lacking(has) for own, has in zip(distinct.values(), stored, strict=True))
        return [request for request in lacking if request]

    def cost(self, requests: Sequence[Request]) -> Counter[str]:
        missing, total = self.missing(requests), Counter[str]()
        for places in by_need(missing).values():
            total += self.model.cost([missing[place] for place in places])
        return total


def _key(request: Request) -> Key:
    return Key(request.content, request.columns)


def _distinct(requests: Sequence[Request]) -> dict[Key, Request]:
    """Sorted, so that requests with the same image or opening are answered together."""
    return dict(sorted({_key(request): request for request in requests}.items()))
