"""Which columns hold a pair of texts. The whole rule:

A header with `AAE` and `SAE`, `first` and `second`, `dialect` and `standard`, or the two labels
picks the columns. Plain text needs none: two files, or one with a tab between the texts, the probed
one first. Any other table needs `columns`: names if it has a header, and numbers if it has none.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from lm_guise.core.errors import InputError
from lm_guise.data.tables import Table, column_name

PROBED = {"aae", "aave", "first", "probed", "dialect"}
REFERENCE = {"sae", "second", "reference", "standard"}
_HEADER_WORDS = {"sentence", "source", "target", "original", "translation", "dialect", "standard"}
Sides = tuple[pd.Series, pd.Series]  # texts by row number, each named for its header


def pair_columns(
    table: Table, columns: Sequence[str], labels: Sequence[str]
) -> tuple[Table, Sides]:
    """The table below any header, and its probed and reference column."""
    if columns and not all(map(str.isdecimal, columns)):
        wanted = [[{column_name(name)} for name in columns]]
    else:
        own = [{column_name(label)} for label in labels]
        wanted = [] if columns else [*[own] * bool(own), [PROBED, REFERENCE]]
    for one, two in wanted:
        if found := _headed(table, one, two):
            if not columns and one >= PROBED:
                _check_sides(*found, labels)
            return found
    if wanted and (columns or not table.is_plain):
        raise _which_columns(table, "has no such header" if columns else "has no known header")
    numbers = list(map(int, columns)) or list(table.places)
    if len(numbers) != 2 or not {*numbers} <= {*table.places}:
        raise _which_columns(table, f"has {len(table.places)} columns with text")
    places = list(map(table.places.index, numbers))
    refuse_header(table.source, *(table.cells[place] for place in places))
    return table, (table.cells[places[0]].rename(""), table.cells[places[1]].rename(""))


def _headed(table: Table, one: set[str], two: set[str]) -> tuple[Table, Sides] | None:
    body = table.under(lambda names: one & {*names} and two & {*names})
    return (body, (body.find(one), body.find(two))) if body else None


def _check_sides(body: Table, sides: Sides, labels: Sequence[str]) -> None:
    order, (probed, reference) = list(body.cells).index, (s.map(_is_terse).mean() for s in sides)
    if (
        column_name(sides[0].name) == "dialect"
        and body.cells.shape[1] > 2
        and probed > 0.5 > reference
    ):
        raise _which_columns(body, "has a column 'dialect' that seems to hold names, not texts")
    places = [order(side.name) for side in sides]
    if labels and agreement(labels) < (places[0] > places[1]):
        problem = (
            f"has the probed texts under {sides[0].name!r}, but the first label is {labels[0]!r}"
        )
        raise _which_columns(body, f"{problem}, and the labels go in the columns' order", places)


def agreement(labels: Sequence[str]) -> int:
    """1 if the labels plainly name the probed variety first, -1 if second, and else 0."""
    first, second = ({*column_name(label).split()} for label in labels)
    if first & REFERENCE or second & PROBED:
        return -1
    return int(bool(first & PROBED or second & REFERENCE))


def _which_columns(table: Table, problem: str, likely: list[int] | None = None) -> InputError:
    if (cells := table.cells).shape[1] < 2:
        return InputError(f"{table.source} has one column. Give pairs as two, or as two files.")
    if not isinstance(cells.columns[0], str):  # the first full row may be a header
        top = (cells.head(10) != "").sum(axis=1).idxmax()
        cells = cells.loc[top + 1 :].set_axis(list(cells.loc[top]), axis=1)
    shown = "; ".join(
        f"{place}: {name[:40]!r}" for place, name in zip(table.places, cells, strict=True)
    )
    likely = likely or sorted(
        cells.head(200).map(len).sum().to_numpy(float).argsort(kind="stable")[-2:]
    )
    numbers = " ".join(str(table.places[place]) for place in likely)
    flag = "--columns " + shlex.join(cells.columns[likely])
    return InputError(
        f"{table.source} {problem}. Its columns are {shown}. Say which two hold the texts, the "
        f"probed variety first, so swap these if need be: `{flag}` if that row is a header, or "
        f"`--columns {numbers}` if it is a pair."
    )


def refuse_header(source: str, *sides: pd.Series) -> None:
    """A few bare words above sentences, or words such as "source", are not scored as a text."""
    terse = pd.concat([side.reset_index(drop=True).map(_is_terse) for side in sides], axis=1)
    tops = [side.iloc[0] for side in sides]
    titled = all(_HEADER_WORDS & {*column_name(t).split()} and t[-1:].isalnum() for t in tops)
    if (titled and len(" ".join(tops)) < 80) or (
        terse.iloc[0].all() and terse.iloc[1:].all(axis=1).mean() < 0.5
    ):
        raise InputError(
            f"{source}, row {sides[0].index[0]}: {tops[0]!r} may be a header or a text. If it is a "
            "header, remove it or give `--columns` its names. If not, add a header above it: "
            "'text' for one column, 'first' and 'second' for two."
        )


def _is_terse(text: str) -> bool:
    words = len(text.split()) + sum(character >= "\u2e80" for character in text) // 2
    return words <= 3 and len(text) <= 30 and text[-1:] not in ".?!。"


def where(table: Table, conditions: Sequence[str]) -> Table:
    """The rows that meet all of `COLUMN=VALUE` and `COLUMN!=VALUE`, in any letter case."""
    for condition in conditions:
        name, sign, value = [*re.split(r"(!=|==?)", condition, maxsplit=1), "", ""][:3]
        if not sign or (column := table.find({column_name(name)})) is None:
            known = ", ".join(map(str, table.cells))
            raise InputError(
                f"{table.source}: `--where` takes COLUMN=VALUE or COLUMN!=VALUE, not "
                f"{condition!r}. Its columns are: {known}."
            )
        equal = column.map(str.casefold) == value.strip().casefold()
        table = replace(table, cells=table.cells[equal != (sign == "!=")])
        if table.cells.empty:
            raise InputError(
                f"{table.source}: no row meets {condition!r}. It has: {sorted({*column})[:9]}."
            )
    return table


def check_aligned(tables: Sequence[Table], sides: Sides) -> None:
    """Equal counts prove nothing if each file has its empty lines in other places."""
    steps, fewest = [side.index - side.index[0] for side in sides], min(map(len, sides))
    astray = steps[0][:fewest] != steps[1][:fewest]
    if len(sides[0]) != len(sides[1]) or (astray.any() and all(s[-1] >= len(s) for s in steps)):
        place = astray.argmax() if astray.any() else fewest
        number, source = min(
            (s.index[place], t.source) for s, t in zip(sides, tables, strict=True) if place < len(s)
        )
        raise InputError(
            f"{source}, row {number} has no partner: the files have {len(sides[0])} and "
            f"{len(sides[1])} texts, which are paired line by line. Add the missing text, or use "
            "an unmatched task."
        )
