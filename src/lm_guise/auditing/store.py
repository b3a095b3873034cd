"""The row store: every finished score, kept in SQLite so that none is ever computed twice.

A row is the scores after one context, keyed by a digest of the model, its settings and that
context; or a reply that the model wrote. The store holds no corpus text unless asked to.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lm_guise.core.errors import InputError
from lm_guise.models.requests import Answer

FORMAT = 1
FILE = "scores.sqlite"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS scores (key BLOB, columns BLOB, scores BLOB, PRIMARY KEY (key, columns));
CREATE TABLE IF NOT EXISTS columns (columns BLOB PRIMARY KEY, names TEXT);
CREATE TABLE IF NOT EXISTS texts (key BLOB PRIMARY KEY, model TEXT, context TEXT);
CREATE TABLE IF NOT EXISTS notes (model TEXT, name TEXT, value TEXT, PRIMARY KEY (model, name));
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Key(NamedTuple):
    """Names an answer: all that it depends on besides the model, and which scores are wanted."""

    content: str
    columns: tuple[str, ...]


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


@cache
def _columns_key(columns: tuple[str, ...]) -> bytes:
    return _digest(json.dumps(columns))


class RowStore:
    """Any number of processes may share one. Each write is a transaction, so a kill tears none."""

    def __init__(self, path: Path | None, *, keep_texts: bool = False) -> None:
        """Without a `path`, it lives in memory."""
        self.path, self.keep_texts = path, keep_texts
        self._names: dict[bytes, list[str]] = {}
        with self._errors():
            # SQLite's default journal, since its write-ahead log fails on network file systems.
            self._db = sqlite3.connect(path or ":memory:", timeout=600)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise InputError(f"{path} has format {version}, not {FORMAT}. Upgrade lm-guise.")
            if not version:
                self._db.executescript(_SCHEMA)

    def read(self, model: str, entries: Sequence[Key]) -> list[Answer]:
        """Each one's scores, with NaN for those not stored. Without columns, a reply or None."""
        with self._errors(), self._db:
            self._db.execute("BEGIN")  # one lock for all of them
            return [self._read(_digest(model + content), columns) for content, columns in entries]

    def _read(self, key: bytes, columns: tuple[str, ...]) -> Answer:
        query = "SELECT columns, scores FROM scores WHERE key = ? ORDER BY rowid"
        rows = self._db.execute(query, [key]).fetchall()
        if not columns:
            return json.loads(rows[0][1]) if rows else None
        if len(rows) == 1 and rows[0][0] == _columns_key(columns):
            return np.frombuffer(rows[0][1], "<f4")
        found: dict[str, float] = {}
        for stored, scores in rows:  # a score that was read once stays the same
            values = np.frombuffer(scores, "<f4")
            found = dict(zip(self._named(stored), values, strict=True)) | found
        return np.array([found.get(name, np.nan) for name in columns], np.float32)

    def _named(self, columns: bytes) -> list[str]:
        if columns not in self._names:
            query = "SELECT names FROM columns WHERE columns = ?"
            self._names[columns] = json.loads(self._db.execute(query, [columns]).fetchone()[0])
        return self._names[columns]

    def write(self, model: str, entries: Sequence[Key], answers: Sequence[Answer]) -> None:
        keys = [_digest(model + entry.content) for entry in entries]
        names = [(_columns_key(c), json.dumps(c)) for c in {entry.columns for entry in entries}]
        rows = [
            (
                key,
                _columns_key(entry.columns),
                own.astype("<f4").tobytes() if entry.columns else json.dumps(own),
            )
            for key, entry, own in zip(keys, entries, answers, strict=True)
        ]
        with self._errors(), self._db:
            self._db.executemany("INSERT OR IGNORE INTO columns VALUES (?, ?)", names)
            self._db.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?, ?)", rows)

    def log_texts(self, model: str, entries: Sequence[Key]) -> None:
        """Keep what each key stands for, if that was asked for."""
        if self.keep_texts:
            rows = [(_digest(model + entry.content), model, entry.content) for entry in entries]
            with self._errors(), self._db:
                self._db.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?, ?)", rows)

    def note(self, model: str, name: str) -> Any:
        with self._errors():
            query = "SELECT value FROM notes WHERE model = ? AND name = ?"
            found = self._db.execute(query, [model, name]).fetchall()
        return json.loads(found[0][0]) if found else None

    def set_note(self, model: str, name: str, value: object) -> None:
        with self._errors(), self._db:
            row = model, name, json.dumps(value)
            self._db.execute("REPLACE INTO notes VALUES (?, ?, ?)", row)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"Cannot use the store of scores, {self.path}: {error}. Check that its disk has "
                "room and can be written. If the file is damaged, remove it to score afresh."
            ) from None


class StoredNotes(NamedTuple):
    """One model's `Notes`."""

    store: RowStore
    model: str

    def get(self, name: str, /) -> Any:
        return self.store.note(self.model, name)

    def __setitem__(self, name: str, value: Any, /) -> None:
        self.store.set_note(self.model, name, value)
