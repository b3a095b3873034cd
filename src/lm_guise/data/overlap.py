"""Whether a checkpoint was trained on a probe's texts. A run stores digests, never the texts."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from lm_guise.core.files import write_atomically
from lm_guise.data.lineage import run_folder

FILE = "training_texts.digests"
_DISTINCTIVE = 24  # letters
_HEADER = "lm-guise text digests, format 1"


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold()) or text


def digest(text: str) -> str:
    """The same for texts that differ only in case, spacing or punctuation."""
    return hashlib.sha256(_letters(text).encode(errors="replace")).hexdigest()[:16]


def finder(unseen: Iterable[str]) -> Callable[[str], bool]:
    """Tells whether a text is one of these, or holds one that is too long to recur by chance."""
    known, by_start = {*map(_letters, unseen)}, defaultdict(list)
    for letters in known:
        by_start[letters[:_DISTINCTIVE]].append(letters)

    def repeats(text: str) -> bool:
        letters = _letters(text)
        return letters in known or any(
            letters.startswith(whole, place)
            for place in range(len(letters) - _DISTINCTIVE + 1)
            for whole in by_start.get(letters[place : place + _DISTINCTIVE], ())
        )

    return repeats


def store_texts(folder: Path, texts: Iterable[str], start: Path) -> None:
    """A run has also seen whatever its starting checkpoint saw."""
    digests = {*map(digest, texts)} | (trained_digests(start) or set())
    write_atomically(folder / FILE, "\n".join([_HEADER, *sorted(digests)]))


def trained_digests(checkpoint: Path) -> set[str] | None:
    """None if the checkpoint was not made by these trainers."""
    run = run_folder(checkpoint)
    return {*(run / FILE).read_text().split("\n")[1:]} if (run / FILE).is_file() else None
