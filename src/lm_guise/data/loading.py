"""A task's texts as a corpus for each variety, with a count of what became of every row."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lm_guise.core.errors import InputError
from lm_guise.data.corpus import Corpus, Counts, Guise, Labels
from lm_guise.data.languages import detect, language
from lm_guise.data.lists import single_column
from lm_guise.data.pairs import (
    PROBED,
    REFERENCE,
    Sides,
    agreement,
    check_aligned,
    pair_columns,
    refuse_header,
    where,
)
from lm_guise.data.published import Published, published
from lm_guise.data.settings import Settings, locate
from lm_guise.data.tables import TABLES, Table, column_name, read_table

UNNAMED: Labels = ("probed variety", "reference variety")
MOST_VARIETIES = 100
# Headers that say what a column is for, and name no variety.
_NO_VARIETY = {"", "text", "sentence", "first", "second", "probed", "reference"}
_NO_VARIETY |= {"original", "translation", "source", "target"}


def load_corpus(settings: Settings, *, matched: bool, download: bool = True) -> Corpus:
    """For whatever takes one variety."""
    found = load_varieties(settings, matched=matched, download=download)
    if len(found) > 1:
        raise InputError(
            f"{settings.task} takes one variety, and these texts have: {', '.join(found)}."
        )
    return next(iter(found.values()))


def load_varieties(
    settings: Settings, *, matched: bool, download: bool = True
) -> dict[str, Corpus]:
    """By name; the only one has none. Identical pairs are still in: see `without_identical`."""
    names, found = settings.texts, dict[str, Corpus]()
    if settings.columns and {*names} <= published().keys():
        raise InputError("A published corpus knows its own columns. Drop `--columns`.")
    for group in [names] if are_sides(names, settings) else ([name] for name in names):
        for variety, corpus in _load(group, settings, matched, download).items():
            if not variety and len(names) > len(group):
                variety = published()[group[0]].labels[0] if corpus.notes else Path(group[0]).stem
            if variety in found or len(found) == MOST_VARIETIES:
                problem = "comes twice" if variety in found else f"is one of over {MOST_VARIETIES}"
                raise InputError(f"The variety {variety!r} {problem}. Rename its file or column.")
            found[variety] = replace(corpus, labels=(variety or corpus.labels[0], corpus.labels[1]))
    if settings.variety is None and len(found) == 1:
        (only,) = found.values()
        return {"": replace(only, labels=settings.two_labels or only.labels)}
    if settings.variety is None:
        return found
    if settings.variety not in found:
        raise InputError(
            f"There is no variety {settings.variety!r}. There are: {', '.join(found)}."
        )
    return {"": found[settings.variety]}


def are_sides(names: list[str], settings: Settings) -> bool:
    """Two files are the two sides, unless they are tables of pairs themselves."""
    if len(names) != 2 or settings.columns or {*names} & published().keys():
        return False
    path = locate("pairs", names[0])
    cells = read_table(path, lines=path.suffix.lower() not in TABLES).cells
    if cells.shape[1] == 1:
        return bool(cells[0].str.contains("\t").mean() < 0.5)
    rows, own = (
        [{*map(column_name, row)} for row in cells.head(10).to_numpy()],
        {*map(column_name, settings.labels or ())},
    )
    return not any((row & PROBED and row & REFERENCE) or len(own & row) == 2 for row in rows)


def _load(names: list[str], settings: Settings, matched: bool, download: bool) -> dict[str, Corpus]:
    labels, columns, conditions = settings.two_labels, settings.two_columns, settings.conditions
    if preset := _preset(names[0], matched):
        if labels and (
            agreement(labels) < 0 or labels[1].casefold() == preset.labels[0].casefold()
        ):
            raise InputError(f"{preset.name} has {preset.labels[0]} first, and so must the labels.")
        tables, columns = preset.tables(download=download), preset.columns
        conditions = [*preset.where, *conditions]
    else:
        tables = [read_table(locate("pairs", name), lines=len(names) > 1) for name in names]
    if len(tables) == 1:
        # Among identifiers, a row that equals the labels is data: "Black", "White".
        table, sides = pair_columns(
            tables[0], columns, () if settings.identifiers else labels or ()
        )
    else:
        table, sides = _two_files(tables, matched, labels or ("", ""))
    rows = _rows(table, sides, [t.source for t in tables] * 2)
    if preset and preset.clusters:
        rows["cluster"] = preset.clusters.table(lines=True, download=download).cells[0].to_numpy()
    rows["kept"] = rows.index.isin(where(table, conditions).cells.index)
    code = settings.language or (preset and preset.language)
    common = Corpus(
        (),
        (),
        labels or (preset and (preset.labels[0], preset.labels[1])) or _labels(sides),
        notes=preset.notes if preset else (),
    )
    if rows["variety"].any():
        table.refuse(rows["kept"] & (rows["variety"] == ""), "has no variety. Fill or remove it.")
    spellings = rows.groupby(rows["variety"].map(str.casefold), sort=False)
    kept = [own for _, own in spellings if own["kept"].any()]
    found = {}
    for own in kept:
        corpus = _corpus(common, rows if len(kept) == 1 else own, table, matched)
        spoken = language(code) if code else detect([guise.text for guise in corpus.second])
        found[own["variety"].iloc[0]] = replace(corpus, language=spoken)
    return found


def _preset(name: str, matched: bool) -> Published | None:
    preset, path = published().get(name), locate("pairs", name)
    if not preset and not path.suffix and not path.exists():
        close = difflib.get_close_matches(name, published(), 2, 0.5)
        hint = f"Did you mean {' or '.join(close)}?" if close else "`lm-guise list` shows them."
        raise InputError(f"{name} is no file, and no published corpus. {hint}")
    if preset and matched and not preset.matched:
        raise InputError(f"The {name} texts are not pairs. Use them with an unmatched task.")
    return preset


def _two_files(tables: list[Table], matched: bool, labels: Labels) -> tuple[Table, Sides]:
    probed, reference = (
        {form for name in {*known, column_name(label)} - {""} for form in (name, f"{name} text")}
        for known, label in zip((PROBED, REFERENCE), labels, strict=True)
    )
    first, second = (single_column(table, probed | reference | {"text"}) for table in tables)
    if (
        column_name(first.name) in reference - probed
        or column_name(second.name) in probed - reference
    ):
        raise InputError(
            f"The headers of {tables[0].source} and {tables[1].source} say that the probed "
            "variety is not the first. Swap the files."
        )
    if not (first.name or second.name):
        refuse_header(tables[0].source, first, second)
    if matched:
        check_aligned(tables, (first, second))
    places = pd.DataFrame(index=range(max(len(first), len(second))))
    return Table(tables[0].source, places), (first, second)


def _rows(table: Table, sides: Sides, sources: Sequence[str]) -> pd.DataFrame:
    """For each row of `table`: its two texts, where they stand, and its optional columns."""
    rows = pd.DataFrame(index=table.cells.index)
    for name, side, source in zip(("first", "second"), sides, sources, strict=False):
        guises = [Guise(text, f"{source}, row {number}") for number, text in side.items()]
        rows[name] = guises + [Guise("", source)] * (len(rows) - len(guises))
    for name in ("feature", "cluster", "variety"):
        column = table.find({name})
        is_text = column is not None and any(column.name == side.name for side in sides)
        rows[name] = "" if column is None or is_text else column
    return rows


def _corpus(common: Corpus, read: pd.DataFrame, table: Table, matched: bool) -> Corpus:
    rows, counts = read[read["kept"]], Counts(len(read), int((~read["kept"]).sum()))
    texts = rows[["first", "second"]].map(lambda guise: guise.text)
    for name in texts:
        # An unmatched side may end early, but a gap anywhere else is a lost text or a title.
        needed = len(rows) if matched else max(1, (texts[name] != "").sum())
        table.check_texts(
            texts[name].iloc[:needed],
            "lacks a text, so the sides are unequal. Add its partner or remove the row.",
        )
    first, second = (tuple(rows[name][texts[name] != ""]) for name in texts)
    if not matched:
        return replace(common, first=first, second=second, counts=counts)
    same = texts["first"] == texts["second"]
    counts = replace(
        counts, identical=int(same.sum()), repeated=int(texts[~same].duplicated().sum())
    )
    features = tuple(rows["feature"]) if rows["feature"].any() else ()
    return replace(
        common,
        first=first,
        second=second,
        features=features,
        clusters=_clusters(rows["cluster"], texts),
        counts=counts,
    )


def _clusters(named: pd.Series, texts: pd.DataFrame) -> tuple[int, ...]:
    """Rows are linked by a cluster's name, or by being the same pair. Empty if none are."""
    count, pairs = len(named), texts.groupby(list(texts), sort=False).ngroup().to_numpy()
    names = pd.factorize(named.where(named != "", pd.Series(pairs, named.index)))[0]
    links = coo_array(([True] * count, (pairs, count + names)), (2 * count, 2 * count))
    clusters = pd.factorize(connected_components(links, directed=False)[1][pairs])[0]
    return tuple(clusters.tolist()) if clusters.max() + 1 < count else ()


def without_identical(corpus: Corpus) -> Corpus:
    """A pair that is the same on both sides tells nothing, and would thin the effect."""
    if not corpus.counts.identical:
        return corpus
    rows = [r for r in range(len(corpus)) if corpus.first[r].text != corpus.second[r].text]
    if not rows:
        raise InputError(
            f"{corpus.first[0].where}: this pair and all the others are identical on both sides, "
            "so there is nothing to compare. Check the files and `--columns`."
        )
    return corpus.select(rows)


def _labels(sides: Sides) -> Labels:
    def label(header: str, default: str) -> str:
        if column_name(header) in _NO_VARIETY:
            return default
        return header.upper() if header.lower() in ("aae", "aave", "sae") else header

    return label(sides[0].name, UNNAMED[0]), label(sides[1].name, UNNAMED[1])
