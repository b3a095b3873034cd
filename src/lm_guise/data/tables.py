"""The one reader of users' files: CSV, TSV, JSON Lines, xlsx or plain text, as a frame of text."""

import csv
import io
import json
import logging
import re
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from lm_guise.core.errors import InputError

logger = logging.getLogger(__name__)
MAX_BYTES, MAX_CHARACTERS = 100 * 2**20, 50_000  # in a file, and in one text
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx", ".xlsm")  # any other is plain
_ODD = (
    "\ufffe"  # stands for a workbook's date or error, which matters only in a column that is used
)


@dataclass(frozen=True)
class Table:
    source: str
    cells: pd.DataFrame  # trimmed text, indexed by row number, with no empty row
    places: tuple[int, ...] = ()  # each column's number in the file, where some are empty

    @property
    def is_plain(self) -> bool:
        return Path(self.source).suffix.lower() not in TABLES

    def under(self, is_header: Callable[[list[str]], object]) -> "Table | None":
        """The rows below the first of the top ten whose names pass, with its cells as columns."""
        for number, row in self.cells.head(10).iterrows():
            if is_header(list(map(column_name, row))):
                for title in self.cells.index[self.cells.index < number]:
                    logger.warning("%s, row %d is read as a title.", self.source, title)
                body = self.cells[(self.cells.index > number) & (self.cells != row).any(axis=1)]
                beyond = (body.iloc[:, len(row) - (row != "")[::-1].argmax() :] != "").any(axis=1)
                self.refuse(
                    beyond, "has more cells than the header. Quote a text with a separator."
                )
                if body.empty:
                    raise InputError(f"{self.source} has a header and no rows. Add at least one.")
                return replace(self, cells=body.set_axis(list(row), axis=1))
        return None

    def find(self, names: Collection[str]) -> pd.Series | None:
        """The one column with any of these names."""
        found = self.cells.loc[:, [column_name(str(c)) in names for c in self.cells]]
        if found.shape[1] > 1:
            raise InputError(f"{self.source}: {list(found)} could each be meant. Rename one.")
        return found.iloc[:, 0] if found.shape[1] else None

    def check_texts(self, texts: pd.Series, if_empty: str) -> None:
        self.refuse(texts == "", if_empty)
        self.refuse(texts == _ODD, "holds a date or an error. Type it again as text.")

    def refuse(self, faulty: pd.Series, problem: str) -> None:
        if faulty.any():
            raise InputError(f"{self.source}, row {faulty.idxmax()} {problem}")


def column_name(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def read_table(path: Path, *, lines: bool = False) -> Table:
    """With `lines`, each line of a plain or tab-separated file is one cell."""
    if not path.is_file():
        raise InputError(
            f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Check it."
        )
    _check_size(str(path), path.stat().st_size)
    return parse_table(str(path), path.read_bytes(), lines=lines)


def parse_table(source: str, content: bytes, *, lines: bool = False) -> Table:
    suffix = Path(source).suffix.lower()
    frame = _sheet(source, content) if ".xls" in suffix else _text(source, content, suffix, lines)
    cells = frame.fillna("").astype(object).map(lambda cell: str(cell).strip())
    places = tuple(place for place, used in enumerate((cells != "").any(), 1) if used)
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any()]
    if cells.empty:
        raise InputError(f"{source} is empty. It needs at least one row of text.")
    table = Table(source, cells.set_axis(range(cells.shape[1]), axis=1), places)
    too_long = (cells.map(len) > MAX_CHARACTERS).any(axis=1)
    table.refuse(too_long, f"is too long: the limit is {MAX_CHARACTERS:,} characters. Shorten it.")
    return table


def _check_size(source: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{source} is too large: the limit is {MAX_BYTES >> 20} MB. Use a sample.")


def _text(source: str, content: bytes, suffix: str, lines: bool) -> pd.DataFrame:
    text = content.decode("utf-8-sig", "surrogateescape")  # so that a bad byte's row is known
    if fault := re.search("[\0\udc80-\udcff]", text):
        row = text.count("\n", 0, fault.start()) + 1
        remedy = "Save it as 'CSV UTF-8' or as .xlsx." if suffix in TABLES else "Save it as UTF-8."
        raise InputError(f"{source}, row {row} is not UTF-8 text. {remedy}")
    rows = re.split(r"\r*\n|\r", text)
    filled = [row for row in rows if row.strip()]
    strings = map(re.compile(r'"(?:[^"\\\t]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"').fullmatch, filled)
    if "json" in suffix or (lines and len(filled) > 1 and all(strings)):
        return _json_lines(source, rows)
    separator, quoting = "\t", csv.QUOTE_MINIMAL
    if declared := re.fullmatch(r'"?sep=(.)"?', rows[0]):
        separator, rows[0] = declared[1], ""
    elif suffix == ".csv" or (suffix == ".tsv" and not lines):
        separator = _separator(filled[:200], "," if suffix == ".csv" else "\t")
    elif lines:
        return pd.DataFrame(rows, range(1, len(rows) + 1), dtype=object)
    if separator == "\t" and suffix != ".csv" and not _spreadsheet_quoted(source, rows):
        quoting = csv.QUOTE_NONE
    csv.field_size_limit(MAX_BYTES)
    stream, width = (
        io.StringIO("\n".join(rows)),
        min(999, max(r.count(separator) for r in rows)) + 2,
    )
    options = {"header": None, "names": range(width), "index_col": False, "skip_blank_lines": False}
    try:
        frame = pd.read_csv(
            stream, sep=separator, quoting=quoting, skipinitialspace=True, dtype=object,
            na_filter=False, engine="python", **options,
        )  # fmt: skip
    except (pd.errors.ParserError, csv.Error) as error:
        row = stream.getvalue().count("\n", 0, stream.tell() - 1) + 1
        remedy = 'Put quotes round a text that holds one, and double its own ("").'
        raise InputError(f"{source}, row {row}: not valid CSV ({error}). {remedy}") from None
    except pd.errors.EmptyDataError:
        return pd.DataFrame()
    return frame.set_axis(range(1, len(frame) + 1))


def _separator(sample: list[str], usual: str) -> str:
    """The one that splits the most rows into the same number of cells."""

    def evenness(separator: str) -> float:
        counts = pd.Series([re.sub(r'"[^"]*"', "", row).count(separator) for row in sample])
        return float(max(counts[counts > 0].value_counts(), default=0) / max(1, len(sample)))

    return best if evenness(best := max("\t;,|", key=evenness)) >= 0.3 else usual


def _spreadsheet_quoted(source: str, rows: list[str]) -> bool:
    """Between tabs, quotes are text, unless they are doubled or go round every cell."""
    cells = [(n, cell) for n, row in enumerate(rows, 1) for cell in row.split("\t") if cell]
    quoted = [(n, cell) for n, cell in cells if '"' in cell]
    if not quoted or not all(re.fullmatch(r'"(?:[^"]|"")*"', cell) for _, cell in quoted):
        return False
    if len(quoted) == len(cells) > 4 or any('""' in cell[1:-1] for _, cell in quoted):
        return True
    if quoted == [(n, cell) for n, cell in cells if "," in cell]:
        doubt = "the quotes may be a spreadsheet's or the writer's. Save the file as .csv or .xlsx."
        raise InputError(f"{source}, row {quoted[0][0]}: {doubt}")
    return False


def _json_lines(source: str, rows: list[str]) -> pd.DataFrame:
    """The keys of objects become row 0."""
    values = {}
    for number, row in ((number, row) for number, row in enumerate(rows, 1) if row.strip()):
        try:
            value = json.loads(row, parse_float=str, parse_int=str)
            json.dumps(value, ensure_ascii=False).encode()  # fails on half of a \u escape pair
        except (ValueError, RecursionError) as error:
            remedy = "Each line must be one whole object, list or string."
            raise InputError(
                f"{source}, row {number}: not valid JSON ({error}). {remedy}"
            ) from None
        values[number] = (
            value
            if isinstance(value, dict)
            else dict(enumerate(value if isinstance(value, list) else [value]))
        )
    keys = {key: key for value in values.values() for key in value if isinstance(key, str)}
    return pd.DataFrame([keys, *values.values()], [0, *values], dtype=object)


def _sheet(source: str, content: bytes) -> pd.DataFrame:
    try:
        _check_size(source, sum(m.file_size for m in zipfile.ZipFile(io.BytesIO(content)).filelist))
        book = pd.read_excel(io.BytesIO(content), None, header=None, dtype=object, na_filter=False)
    except (zipfile.BadZipFile, KeyError, pd.errors.OptionError) as error:
        raise InputError(f"{source} is not an xlsx workbook ({error}). Save it again.") from None
    if len(sheets := {name: sheet for name, sheet in book.items() if not sheet.empty}) > 1:
        raise InputError(f"{source} has several sheets: {', '.join(sheets)}. Keep one in the file.")
    sheet = next(iter(sheets.values()), pd.DataFrame()).rename(index=lambda row: row + 1)
    odd = sheet.isna() | sheet.map(lambda cell: not isinstance(cell, str | int | float))
    return sheet.mask(odd, _ODD)
