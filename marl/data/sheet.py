"""From a text file, as a person or a spreadsheet saved it, to named columns of cells."""

import csv
import io
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from marl.errors import UserError

MAX_BYTES = 50_000_000
SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
# Full-width forms, and spaces of no width. NFKC would also turn ten cubed, with its superscript, into 103.
_PLAIN = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x200B: None, 0xFEFF: None}

Row = tuple[int, list[str]]
"""A line number and its cells."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    separator: str
    columns: dict[str, list[str]]
    """Only the first may have no name, as the index that pandas and R write has none."""
    header_line: int
    lines: list[int]
    notes: list[str]

    def where(self, column: str, cell: str) -> str:
        return f"{self.path}, line {self.lines[self.columns[column].index(cell)]}, column '{column}'"


def tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).translate(_PLAIN).split())


def read_sheet(path: Path) -> Sheet:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise UserError(
            f"{path} has {size / 1e6:,.0f} MB, and the limit for a table is {MAX_BYTES // 10**6} MB. Save numbers "
            "as a .npy or .npz file, which may be much larger."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as 'CSV UTF-8'.") from None
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text: it has zero bytes. Save it as 'CSV UTF-8'.")
    separator = _separator(path, text)
    rows = list(_rows(path, text, separator, strict=True))
    top = next((i for i, (_, cells) in enumerate(rows) if _is_header(cells, rows[-1][1])), 0)
    if len(rows) < top + 2:
        raise UserError(f"{path} has no rows of data. It needs a line of column names, then a line for each thing.")
    (header_line, header), body = rows[top], rows[top + 1 :]
    data = [row for row in body if row[1] != header]
    notes = [f"title lines skipped above the header: {top}"] * (top > 0)
    notes += [f"repeats of the header skipped: {len(body) - len(data)}"] * (len(data) < len(body))
    columns = _columns(path, rows[top], data, separator)
    return Sheet(path, separator, columns, header_line, [line for line, _ in data], notes)


def _is_header(cells: list[str], last: list[str]) -> bool:
    """A title fills one cell. So does the header of a table with one named column."""
    filled = [i for i, cell in enumerate(cells) if cell]
    return len(filled) > 1 or (filled == [1] and sum(map(bool, last)) == 2)


def _rows(path: Path, text: str, separator: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            # An unclosed quote swallows the rows below it.
            if strict and any(cell.count("\n") and cell.count(separator) >= max(len(raw) - 1, 2) for cell in raw):
                raise csv.Error("a quoted cell runs on over whole rows")
            if any(cells := [tidy(cell) for cell in raw]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(f'{path}, line {line}: {error}. Close the quote (") or remove it.') from None


def _separator(path: Path, text: str) -> str:
    """The one that cuts most lines into equally many cells. csv.Sniffer is misled by titles and decimal commas."""
    scores = {}
    for separator in SEPARATORS:
        widths = Counter(len(cells) for _, cells in itertools.islice(_rows(path, text, separator, strict=False), 200))
        scores[separator] = max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best] == scores[second] != (0, 0):
        raise UserError(
            f"{path} could be separated by {SEPARATORS[best]} or by {SEPARATORS[second]}. Take the one that is "
            "not the separator out of the column names."
        )
    return best


def _columns(path: Path, top: Row, data: list[Row], separator: str) -> dict[str, list[str]]:
    header_line, header = top
    named = max(i for i, name in enumerate(header) if name) + 1
    for line, cells in data:
        if len(cells) < named or any(cells[named:]):
            raise UserError(
                f"{path}, line {line} has {len(cells)} cells, but the header on line {header_line} names {named} "
                f"columns. Give every row a cell for each column, quote cells that contain {SEPARATORS[separator]}, "
                "and delete titles, notes and totals."
            )
    columns: dict[str, list[str]] = {}
    seen: set[str] = set()
    for i, name in enumerate(header[:named]):
        cells = [row[i] for _, row in data]
        if not name and not any(cells):
            continue
        if not name and (columns or len(set(cells)) < len(cells)):
            raise UserError(f"{path}, line {header_line}: column {i + 1} has no name. Name it, or delete a title here.")
        if name.casefold() in seen:
            raise UserError(
                f"{path}, line {header_line}: two columns are called '{name}'. Rename one or, if this line is data, "
                "add a line of column names above it."
            )
        seen.add(name.casefold())
        columns[name] = cells
    return columns
