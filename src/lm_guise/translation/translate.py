"""`lm-guise translate`: ask, check, retry, and keep each row as it arrives."""

import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from lm_guise.core.errors import InputError
from lm_guise.data.dialogue_files import Entry, read_dialogues
from lm_guise.data.dialogues import Unusable
from lm_guise.translation.journal import Journal
from lm_guise.translation.protocol import AAE, as_json, request, translation
from lm_guise.translation.translators import Endpoint, LocalModel, Translator

logger = logging.getLogger(__name__)
CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Job:
    source: str
    out: Path
    model: str
    base_url: str | None = None
    variety: str = AAE
    split: str = "train"
    limit: int | None = None
    concurrency: int = 8
    attempts: int = 3
    max_tokens: int | None = None
    retry_failed: bool = False
    dry_run: bool = False
    tokenizer: str | None = None


def translate(job: Job) -> str:
    """Returns a summary for the user."""
    if job.out.suffix != ".jsonl":
        raise InputError(f"{job.out}: the output is JSON Lines, so end its name in .jsonl.")
    entries, tally = read_dialogues(job.source, split=job.split, replies=2)
    logger.info("%s: %s", job.source, tally)
    if job.dry_run:
        return _count(
            job, _waiting(job, entries, Journal(job.out, entries, job.model, job.variety))
        )
    job.out.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(job.out.with_name(f".{job.out.name}.lock"), blocking=False):
            journal = Journal(job.out, entries, job.model, job.variety)
            if waiting := _waiting(job, entries, journal):
                _run(job, waiting, journal)
    except Timeout:
        raise InputError(f"Another run is writing {job.out}. Wait for it, or stop it.") from None
    return _summary(journal)


def _waiting(job: Job, entries: list[Entry], journal: Journal) -> list[Entry]:
    given_up = {row for row, failure in journal.failed.items() if not failure["will_retry"]}
    settled = journal.done if job.retry_failed else journal.done | given_up
    return [entry for entry in entries[: job.limit] if entry.row not in settled]


def _run(job: Job, entries: list[Entry], journal: Journal) -> None:
    translator: Translator
    if job.base_url:
        translator = Endpoint(job.model, job.base_url, job.concurrency, job.max_tokens)
    else:
        translator = LocalModel(job.model, job.concurrency, job.max_tokens)
        entries = sorted(entries, key=lambda entry: len(as_json(entry.dialogue)))  # less padding

    def settle(batch: list[Entry]) -> int:
        waiting = batch
        for attempt in range(1, job.attempts + 1):
            replies = translator([request(entry.dialogue, job.variety) for entry in waiting])
            asked, waiting = waiting, []
            for entry, reply in zip(asked, replies, strict=True):
                try:
                    journal.add(entry, translation(entry.dialogue, reply))
                except Unusable as reason:
                    if attempt < job.attempts:
                        waiting.append(entry)
                    else:
                        journal.fail(entry, str(reason), retryable=reply.retryable)
            if not waiting:
                break
        return len(batch)

    size, pool = translator.batch_size, ThreadPoolExecutor(translator.threads)
    try:
        with tqdm(total=len(entries), desc="Translating", unit=" rows") as bar:
            futures = [
                pool.submit(settle, entries[i : i + size]) for i in range(0, len(entries), size)
            ]
            for future in as_completed(futures):
                bar.update(future.result())
    finally:
        pool.shutdown(cancel_futures=True)  # answers already paid for are still awaited and kept


def _count(job: Job, entries: list[Entry]) -> str:
    sent = ["\n".join(m["content"] for m in request(e.dialogue, job.variety)) for e in entries]
    returned = [as_json(entry.dialogue) for entry in entries]
    name = job.tokenizer or (None if job.base_url else job.model)
    if name and entries:
        from lm_guise.models.checkpoints import Checkpoint

        tokenizer, how = Checkpoint.find(name).tokenizer, f"by the tokenizer of {name}"
        counts = [sum(map(len, tokenizer(t, verbose=False)["input_ids"])) for t in (sent, returned)]
    else:
        how = f"at {CHARACTERS_PER_TOKEN} characters each; `--tokenizer` counts them exactly"
        counts = [sum(map(len, texts)) // CHARACTERS_PER_TOKEN for texts in (sent, returned)]
    return (
        f"Dry run: {len(entries):,} rows to translate, {counts[0]:,} tokens in and about "
        f"{counts[1]:,} out ({how}). A row is tried up to {job.attempts} times."
    )


def _summary(journal: Journal) -> str:
    reasons = Counter(failure["reason"] for failure in journal.failed.values())
    failures = [f"  {count:,}: {reason}" for reason, count in reasons.most_common(10)]
    if failures:
        failures.insert(
            0, f"{reasons.total():,} rows failed, and are listed in {journal.failures}:"
        )
    if not journal.done:
        raise InputError("\n".join(["No row was translated.", *failures]))
    share = journal.turns[True] / journal.turns.total()
    done = f"{len(journal.done):,} model-translated rows in {journal.path}."
    return "\n".join([f"{done} {share:.0%} of their turns came back unchanged.", *failures])
