"""Read a table, as a person or a spreadsheet saved it, into columns of cells. It must not import torch.

The `csv` module splits the rows. pandas would fill a short row with empty cells, and does not tell a row's line.
"""

import contextlib
import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from marl.data.cells import NUMBER, tidy
from marl.data.text_files import MAX_COLUMNS, Limits, is_workbook, read_lines
from marl.errors import UserError

SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces"}
Separator = Literal["commas", "tabs", "semicolons", "bars", "spaces"]
Header = bool | Literal["comment"]
SAMPLE = 200
"""The separator and the header are found from this many rows."""

Row = tuple[str, ...]
Sample = dict[int, list[str]]
"""The first rows of a file, by line number."""


@dataclass(frozen=True, kw_only=True)
class TableKeys:
    """What the user says of a table, under the names of the task's keys. None leaves it to the cells.

    `comments` and `repeated_headers` say whether those are skipped. No config key sets them.
    """

    header: Header | None = None
    separator: Separator | None = None
    sheet: str | None = None
    quotes: bool | None = None
    totals: bool | None = None
    id_column: str | None = None
    label_column: str | None = None
    ignore_columns: tuple[str, ...] | None = None
    continuous_columns: tuple[str, ...] | None = None
    category_columns: tuple[str, ...] | None = None
    text_column: str | None = None
    comments: bool = True
    repeated_headers: bool = False


class Required(NamedTuple):
    """A column that the table must have. The header is then the line that names it."""

    name: str
    matches: Callable[[str], object]


@dataclass(frozen=True)
class Column:
    path: Path | str
    name: str
    cells: Sequence[str]
    lines: Sequence[int]
    unit: str = "line"

    def error(self, cell: str, problem: str) -> UserError:
        place = f"{self.path}, {self.unit} {self.lines[self.cells.index(cell)]}"
        return UserError(f"{place}: the {self.name!r} cell {problem}.")


@dataclass(frozen=True)
class Sheet:
    """A table's cells. The names of its columns may be empty, or repeat."""

    path: Path
    separator: str
    names: Row
    header_line: int
    rows: list[Row]
    lines: list[int]
    notes: list[str]

    @functools.cached_property
    def columns(self) -> list[Column]:
        return [Column(self.path, name, [row[i] for row in self.rows], self.lines) for i, name in enumerate(self.names)]


def read_sheet(
    path: Path, limits: Limits, clean: Callable[[str], str], keys: TableKeys, required: Required | None = None
) -> Sheet:
    """Pass every cell through `clean`. Titles, comments, empty rows and repeats of the header are skipped."""
    text = read_lines(path, limits, keys.sheet)
    marks = [mark for mark, name in SEPARATORS.items() if name == keys.separator]
    marks = [","] if is_workbook(path) else marks or [mark for mark in SEPARATORS if mark != " " or not required]
    if any(
        len(line.split(mark.strip(" ") or None, MAX_COLUMNS)) > MAX_COLUMNS for line in text[:SAMPLE] for mark in marks
    ):
        raise limits.exceeded(path, f"{MAX_COLUMNS:,} columns")
    top = itertools.takewhile(lambda line: re.match(r"#[ #\n]|\s*$", line), text if keys.comments else ())
    comment_line, comment = 0, ""
    for number, line in enumerate(top, 1):
        if line.strip():
            comment_line, comment, text[number - 1] = number, line.lstrip("# "), "\n"
    found = _by_name(text, marks, required) if required else None
    if comment and (keys.header == "comment" or (required and not found)):
        text[comment_line - 1], comment = comment, ""
        found = _by_name(text, marks, required) if required else None
    if required and not found:
        raise UserError(
            f"{path} has no header with a '{required.name}' column in its first {SAMPLE} rows. It must be UTF-8 text "
            f"with a header such as colour,shape,{required.name}, and commas, semicolons, tabs or bars between cells."
        )
    separator, start = found or _by_shape(path, text, marks)
    quotes = keys.quotes
    # Sentences between tabs are written without quoting, and a quotation may run over several of them.
    if quotes is None and keys.text_column and separator == "\t" and _is_regular(text[start - 1 :], separator):
        quotes = False
    rows, lines = _rows(path, text, start, separator, quotes, clean, limits)
    notes = [f"lines skipped above the table: {start - 1}"] if start > 1 else []
    commented = tuple(map(clean, next(_reader([comment], separator), ())))
    if not rows:
        names: Row = ()
    elif keys.header is False:
        names = tuple(f"column_{i + 1}" if any(rows[0][i:]) else "" for i in range(len(rows[0])))
    elif keys.header is None and len(commented) == len(rows[0]) > 1 and _is_data(rows):
        names, start = commented, comment_line
    else:
        names, rows, lines = rows[0], rows[1:], lines[1:]
    kept = [i for i, row in enumerate(rows) if row != names]
    # If each name is also a value of its column, a row like the header is a thing.
    doubtful = keys.header and not keys.repeated_headers and len(kept) < len(rows)
    if len(kept) < len(rows) and not (doubtful and like_data(names, [rows[i] for i in kept]) == list(names)):
        notes.append(f"repeats of the header skipped: {len(rows) - len(kept)}")
        rows, lines = [rows[i] for i in kept], [lines[i] for i in kept]
    if not rows:
        raise UserError(f"{path} has no rows of data. It needs a line of column names, then a line for each row.")
    return Sheet(path, separator, names, start, rows, lines, notes)


def like_data(row: Sequence[str], others: Sequence[Row]) -> list[str]:
    """Return the cells of a row that are numbers, or that the other rows have in the same column."""
    return [
        cell
        for i, cell in enumerate(row)
        if NUMBER.fullmatch(cell.replace(",", ".")) or (cell and any(other[i] == cell for other in others[:10_000]))
    ]


def _is_data(rows: list[Row]) -> bool:
    """Whether the first row cannot be a header. A whole number that its column lacks could be a name, as a year is."""
    first, others = rows[0], rows[1:SAMPLE]
    years = [cell for i, cell in enumerate(first) if cell.isdecimal() and all(row[i] != cell for row in others)]
    return 2 * (len(like_data(first, [row for row in others if row != first])) - len(years)) >= len(first)


def _reader(lines: Iterable[str], separator: str, **options: Any) -> Any:
    lines = (line.strip() + "\n" for line in lines) if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)


def _is_regular(lines: list[str], separator: str) -> bool:
    """Whether every line would be a row of several cells if quotes meant nothing."""
    counts = {line.count(separator) for line in lines if line.strip()}
    return len(counts) == 1 and counts != {0}


def _rows(
    path: Path, text: list[str], start: int, mark: str, quotes: bool | None, clean: Callable[[str], str], limits: Limits
) -> tuple[list[Row], list[int]]:
    """Return the rows from line `start` on that are not empty, all as long as the first, and the line of each."""
    body, clean = text[start - 1 :], functools.lru_cache(2**16)(clean)
    quoting = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    reader, line = _reader(body, mark, quoting=quoting), start
    rows: list[Row] = []
    lines = []
    with contextlib.suppress(csv.Error):  # The loop below reports it, with its line.
        counted = filter(any, _reader(body if len(body) > limits.rows else (), mark, quoting=quoting))
        if next(itertools.islice(counted, limits.rows + 1, None), None):
            raise limits.exceeded(path, f"{limits.rows:,} rows")
    regular = functools.cache(lambda: _is_regular(body, mark))
    try:
        for raw in reader:
            if quotes is False:
                raw = [cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell for cell in raw]
            elif reader.line_num > line - start + 1 or (raw and "\n" in raw[-1]):
                # Strict parsing of every row would refuse `"a" ,b` too.
                list(_reader(body[line - start : reader.line_num], mark, strict=True))
                swallowed = any(cell.count(mark) == cell.count("\n") * (len(raw) - 1) > 1 for cell in raw)
                if quotes is None and (swallowed or regular()):
                    raise csv.Error("a quoted cell runs on over whole rows (if it is meant to, set task.quotes=true)")
            if any(cells := tuple(map(clean, raw))):
                first = rows[0] if rows else cells
                if any(cells[len(first) :]) or any(first[len(cells) :]):
                    raise UserError(
                        f"{path}, line {line} has {len(cells)} cells, but the header on line {start} has {len(first)}. "
                        f"Give every row a cell for each column, quote cells that contain {SEPARATORS[mark]}, and "
                        "delete titles, notes and totals."
                    )
                rows.append(cells[: len(first)] + ("",) * (len(first) - len(cells)))
                lines.append(line)
            line = start + reader.line_num
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line}: {error}. Close the quote (") or remove it. If quotes are part of the text, set '
            "task.quotes=false."
        ) from None
    return rows, lines


def _sample(text: list[str], separator: str) -> Sample:
    reader, line, sample = _reader(text, separator), 1, Sample()
    # With the wrong separator a cell may outgrow csv's limit. With the right one, `_rows` reports it.
    with contextlib.suppress(csv.Error):
        while len(sample) < SAMPLE and (cells := next(reader, None)) is not None:
            if any(cells := list(map(str.strip, cells))):
                sample[line] = cells
            line = reader.line_num + 1
    return sample


def _by_name(text: list[str], marks: list[str], required: Required) -> tuple[str, int] | None:
    """Return the separator and the line of the header. The name alone on a line may be a title, so that comes last."""
    found = [
        (sum(map(bool, cells)) == 1, line, -len(cells), marks.index(separator), separator)
        for separator in marks
        for line, cells in _sample(text, separator).items()
        if any(required.matches(tidy(cell)) for cell in cells)
    ]
    return (min(found)[-1], min(found)[1]) if found else None


def _by_shape(path: Path, text: list[str], marks: list[str]) -> tuple[str, int]:
    """Return the separator that cuts most lines into equally many cells, and the line at which the table starts.

    csv.Sniffer is misled by titles and decimal commas.
    """
    samples, scores = {mark: _sample(text, mark) for mark in marks}, {}
    for mark, sample in samples.items():
        widths = Counter(map(len, sample.values()))
        scores[mark] = max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))
    # Spaces also stand between words, so they separate only if nothing else does, and in the very first line.
    count, width = scores.pop(" ", (0, 0))
    best, *others = sorted(scores, key=scores.__getitem__, reverse=True) or [" "]
    if scores and 2 * scores[best][0] < count and 2 * count > len(samples[" "]):
        if len(next(iter(samples[" "].values()))) != width:
            raise UserError(
                f"{path}: most lines have {width} words, but the first has not, so it is unclear whether spaces "
                "separate columns. If they do, set task.separator=spaces and delete any title; if not, set "
                "task.separator=commas."
            )
        best = " "
    elif others and scores[best] == scores[others[0]] != (0, 0):
        raise UserError(
            f"{path} could be separated by {SEPARATORS[best]} or by {SEPARATORS[others[0]]}. Say which, as with "
            f"task.separator={SEPARATORS[best]}."
        )
    filled = {line: [i for i, cell in enumerate(cells) if cell] for line, cells in samples[best].items()}
    # A title fills one cell. So does the header of a table with an index and one named column.
    indexed = bool(filled) and len(filled[max(filled)]) == 2
    headers = (line for line, places in filled.items() if len(places) > 1 or (places == [1] and indexed))
    return best, next(headers, min(filled, default=1))
