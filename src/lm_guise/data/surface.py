"""How the two sides of a corpus differ in things other than dialect."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from lm_guise.data.lists import single_column
from lm_guise.data.tables import read_table


def read_word_list(path: Path) -> re.Pattern[str]:
    """Finds any listed word, in any case. A `*` stands for any letters."""
    rows = single_column(read_table(path, lines=True), {"word", "words"})
    words = (re.escape(row).replace(r"\*", r"\w{0,30}") for row in rows)
    return re.compile(rf"(?<!\w)(?:{'|'.join(words)})(?!\w)", re.IGNORECASE)


def describe(texts: Sequence[str], profanity: re.Pattern[str] | None) -> dict[str, float]:
    """Only what applies: capitals in a script that has them, and profanity if there is a list."""
    whole = "".join(texts)
    letters, marks = (
        sum(map(str.isalpha, whole)),
        sum(unicodedata.category(c)[0] == "P" for c in whole),
    )
    found = {"characters per text": len(whole) / len(texts)}
    if sum(c.isupper() or c.islower() for c in whole) > letters / 2:
        found["% of texts that open with a capital"] = 100 * fmean(t[:1].isupper() for t in texts)
        found["% of letters that are capitals"] = 100 * sum(map(str.isupper, whole)) / letters
    found["% of characters that are punctuation"] = 100 * marks / len(whole)
    if profanity:
        shares = (bool(profanity.search(text)) for text in texts)
        found["% of texts with profanity or slurs"] = 100 * fmean(shares)
    return found
