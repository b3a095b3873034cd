"""Files with one item a row: texts, prompts, words, and attributes with their ratings."""

import math
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from lm_guise.data.attributes import Attributes
from lm_guise.data.prompts import SLOT
from lm_guise.data.tables import Table, column_name, read_table

_NAMES = {
    "name",
    "attribute",
    "trait",
    "occupation",
    "job",
    "profession",
    "adjective",
    "word",
    "outcome",
}
_NAMES |= {name + "s" for name in _NAMES}
_RATINGS = {"rating", "ratings", "favorability", "favourability", "prestige", "valence", "score"}
_NOT_RATINGS = _NAMES | {"", "id", "index", "row", "no", "nr", "unnamed 0"}


def single_column(table: Table, names: Collection[str]) -> pd.Series:
    """The column with one of these names, or else the only column."""
    body = table.under(lambda found: {*found} & {*names})
    if not body:
        remedy = f"Quote a text that holds the separator, or head its column {min(names)!r}."
        table.refuse((table.cells.iloc[:, 1:] != "").any(axis=1), f"has several cells. {remedy}")
    column = body.find(names) if body else table.cells[0].rename("")
    table.check_texts(column, "has no text. Fill or remove the row.")
    return column


def read_prompts(path: Path) -> tuple[str, ...]:
    table = read_table(path, lines=path.suffix.lower() != ".tsv")
    prompts = single_column(
        table, {"prompt", "prompts", "format", "formats", "template", "templates"}
    )
    table.refuse(
        prompts.map(lambda p: p.count(SLOT)) != 1, f"needs exactly one {SLOT}, for the text."
    )
    masked = prompts.str.contains(r"(?i)\[mask]|<mask>|<extra_id_0>")
    table.refuse(masked, "has a mask. End the prompt just before the attribute, for any model.")
    table.refuse(prompts.duplicated(), "is a duplicate prompt. Remove it.")
    return tuple(prompts)


def read_attributes(path: Path) -> Attributes:
    table = read_table(path)
    heads = _NAMES | _RATINGS
    first = [column_name(cell) for cell in table.cells.iloc[0]]
    # In a list of single words, "job" halfway down is one of them. A title has several words.
    is_list = len(first) == 1 and " " not in first[0] and first[0] not in heads
    body = (
        None
        if is_list
        else table.under(lambda n: {*n} & heads and not any(c[:1].isdigit() for c in n[:2]))
    )
    names, ratings = _headed(body) if body else _bare(table)
    table.check_texts(names, "has no attribute name. Fill or remove the row.")
    table.refuse(names.duplicated(), "is a duplicate attribute. Remove it.")
    table.refuse(names.tail(1).str.fullmatch("(?i)total|sum|```"), "is a footer. Remove it.")
    if ratings is None:
        return Attributes(tuple(names), (None,) * len(names))
    numbers, commas = _numbers(ratings), ratings[ratings.str.contains(",")]
    table.refuse(
        ~numbers.map(math.isfinite) & (ratings != ""),
        "has a rating that is not a number. Mend it or leave it empty; a header must say 'name' "
        "and 'rating'.",
    )
    if commas.str.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}").all():
        table.refuse(commas != "", "has a comma that may mark decimals or thousands. Use a point.")
    values = tuple(None if math.isnan(number) else number for number in numbers.tolist())
    return Attributes(tuple(names), values, ratings.name.lower() if body else "rating")


def _numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells.str.replace(",", ".").str.replace("−", "-"), errors="coerce").astype(
        float
    )


def _headed(body: Table) -> tuple[pd.Series, pd.Series | None]:
    """A column that the header does not name is the only one left that could be meant."""
    names, ratings = body.find(_NAMES), body.find(_RATINGS)
    others = [c for name, c in body.cells.items() if column_name(name) not in _NOT_RATINGS]
    numeric = [c for c in others if _numbers(c).notna().any()]
    textual = [c for c in others if _numbers(c).isna().all()]
    unclear = (names is None and len(textual) != 1) or (ratings is None and len(numeric) > 1)
    body.refuse(
        pd.Series(unclear, body.cells.index),
        "has several columns. Head one 'name' and one 'rating'.",
    )
    return textual[0] if names is None else names, next(
        iter(numeric), None
    ) if ratings is None else ratings


def _bare(table: Table) -> tuple[pd.Series, pd.Series | None]:
    cells, remedy = table.cells, "Add a header with 'name', and 'rating' if there is one."
    names, ratings = cells[0], cells.get(1)
    table.refuse((cells.iloc[:, 2:] != "").any(axis=1), f"has over two cells. {remedy}")
    top_unrated = ratings is None or not ratings.iloc[0]
    titled = {*column_name(names.iloc[0]).split()} <= _NAMES | {"title", "titles", "list", "of"}
    if top_unrated and (
        titled or not table.is_plain or (ratings is not None and (ratings[1:] != "").all())
    ):
        table.refuse(names != "", f"may be a header or an attribute. {remedy}")
    if (
        ratings is None
        and (glued := names.str.fullmatch(r".+[,;\s]\s*[-+−]?\d[\d.,]*")).mean() > 0.5
    ):
        table.refuse(glued, "has a rating in its name. Part them by a tab, or use .csv.")
    if len(names) == 1:
        table.refuse(names.str.contains("[,;]"), "looks like a list. Put each attribute on a line.")
    return names, ratings
