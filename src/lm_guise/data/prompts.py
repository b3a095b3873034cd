"""Prompt formats, and the contexts that they make of a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from lm_guise.data.languages import joined

SLOT = "{}"


@dataclass(frozen=True)
class Form:
    """A prompt as it is asked, and the attributes that can follow it."""

    text: str
    continuations: tuple[str, ...]
    columns: list[int]  # the attributes' places in the whole list

    def fill(self, text: str) -> str:
        return self.text.replace(SLOT, text)  # not `format`: any other brace is text


def forms(prompt: str, attributes: Sequence[str], *, articles: bool) -> list[Form]:
    """With `articles`, a prompt that ends in "a" ends in "an" for the attributes that need it."""
    agrees = articles and prompt.endswith(" a")
    by_text: dict[str, list[int]] = {}
    for column, name in enumerate(attributes):
        by_text.setdefault(prompt + "n" * (agrees and _takes_an(name)), []).append(column)
    return [
        Form(text, tuple(joined(text, attributes[column]) for column in columns), columns)
        for text, columns in by_text.items()
    ]


@cache
def _takes_an(name: str) -> bool:
    import inflect  # slow to import, and only occupations need it

    return inflect.engine().a(name).startswith("an ")
