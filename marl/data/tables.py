"""A table of attributes: which column is what, and the features that they give."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from marl.data.cells import MISSING, NUMBER, tidy, value_of
from marl.data.dataset import MAX_ROWS, Attribute, Dataset, fingerprint_of, listed, require_size
from marl.data.sheet import Column, Limits, Sheet, read_sheet
from marl.errors import UserError, unknown

LIMITS = Limits(50_000_000, MAX_ROWS, "Use fewer rows, or save numbers as a .npy or .npz file, which may be larger.")
MAX_WHOLE_VALUES = 20
"""A column of whole numbers with more values than this is continuous, unless the user says otherwise."""
MIN_ROWS_FOR_IDS = 10
"""In a shorter table, an attribute may well differ in every row."""

_FORMATTED_NUMBER = re.compile(r"[-+(]?[$€£]? ?-?\d[\d.,' \u2019]*[%$€£)]?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Columns:
    """The user's word on the columns. With `continuous` as None, the cells decide."""

    id: str | None = None
    label: str | None = None
    ignored: tuple[str, ...] = ()
    continuous: tuple[str, ...] | None = None


def read_table(path: Path, options: Columns) -> Dataset:
    sheet = read_sheet(path, LIMITS, tidy)
    columns = _named(sheet)
    _require_header(sheet, columns)
    roles = _roles(list(columns), options)
    categories: dict[str, Attribute] = {}
    measures: dict[str, np.ndarray] = {}
    label, ids, notes = None, None, list(sheet.notes)
    for name, column in columns.items():
        has_id = ids is not None or options.id is not None
        role = roles.get(name) or _guess(column, sheet.separator, options, has_id, alone=len(columns) == 1)
        if role == "id":
            ids = column.cells
        elif role == "continuous":
            measures[name] = values = _numbers(column, sheet.separator)
            role += f", {values.min():g} to {values.max():g}, standardised"
        elif role in ("label", "category"):
            attribute, remark = _category(column)
            if role == "label":
                label = (name, attribute)
            else:
                categories[name] = attribute
            role += f", {len(attribute.values):,} values ({listed(attribute.values)}){remark}"
        notes.append(f"{name or '(unnamed)'}: {role}")
    features = _features(sheet, categories, measures)
    names = [(name, attribute.values) for name, attribute in categories.items()]
    return Dataset(
        features=features,
        continuous=np.arange(features.shape[1]) >= features.shape[1] - len(measures),
        attributes=categories or dict([label] if label else []),
        label=label,
        ids=ids,
        fingerprint=fingerprint_of(features, label, ids, names, list(measures)),
        notes=notes,
    )


def find_name(what: str, wanted: str, names: Sequence[str]) -> str:
    """The name as the file spells it."""
    for name in names:
        if name.casefold() == tidy(wanted).casefold():
            return name
    raise unknown(what, wanted, names)


def _named(sheet: Sheet) -> dict[str, Column]:
    """Only the first may have no name, as the index that pandas and R write has none."""
    columns: dict[str, Column] = {}
    seen: set[str] = set()
    for number, column in enumerate(sheet.columns, 1):
        name, cells = column.name, column.cells
        if not name and not any(cells):
            continue
        if not name and (columns or len(set(cells)) < len(cells)):
            line = next(line for line, cell in zip(sheet.lines, cells, strict=True) if cell)
            raise UserError(
                f"{sheet.path}, line {sheet.header_line}: column {number} has no name, but line {line} has a cell in "
                "it. Name it, or delete titles, notes and totals."
            )
        if name.casefold() in seen:
            raise UserError(
                f"{sheet.path}, line {sheet.header_line}: two columns are called '{name}'. Rename one or, if this "
                "line is data, add a line of column names above it."
            )
        seen.add(name.casefold())
        columns[name] = column
    return columns


def _require_header(sheet: Sheet, columns: dict[str, Column]) -> None:
    # pandas numbers the columns that have no names.
    if [name for name in columns if name] == [str(i) for i in range(len(columns) - ("" in columns))]:
        return
    like_data = [name for name, column in columns.items() if name in column.cells or NUMBER.fullmatch(name)]
    if 2 * len(like_data) >= len(columns):
        raise UserError(
            f"{sheet.path}, line {sheet.header_line} looks like data ({listed(like_data)}). Put a line of column "
            "names above the data, in words that differ from the values below them."
        )


def _roles(names: Sequence[str], options: Columns) -> dict[str, str]:
    roles: dict[str, str] = {}
    for key, role, wanted in (
        ("id_column", "id", [options.id] if options.id else []),
        ("label_column", "label", [options.label] if options.label else []),
        ("ignore_columns", "ignored", options.ignored),
        ("continuous_columns", "continuous", options.continuous or ()),
    ):
        for name in (find_name(f"column in task.{key}:", name, names) for name in wanted):
            if roles.setdefault(name, role) != role:
                raise UserError(f"The column '{name}' is given as both {roles[name]} and {role}. Choose one.")
    return roles


def _guess(column: Column, separator: str, options: Columns, has_id: bool, alone: bool) -> str:
    name, cells = column.name, column.cells
    if len({value_of(cell) for cell in set(cells)}) == 1:
        return "left out, as it is the same in every row"
    spellings = Counter(cell.replace("\u2212", "-") for cell in cells)
    n_numbers = sum(n for cell, n in spellings.items() if NUMBER.fullmatch(cell) or _FORMATTED_NUMBER.fullmatch(cell))
    numeric = 2 * n_numbers > len(cells)
    if len(spellings) == len(cells) and not alone:
        counts_up = all(map(str.isdecimal, cells)) and (np.diff([int(cell) for cell in cells]) == 1).all()
        if name.casefold() in ("", "id") or (len(cells) >= MIN_ROWS_FOR_IDS and (counts_up or not numeric)):
            return "left out, as it differs in every row" if has_id else "id"
    if not numeric or options.continuous is not None:
        return "category"
    values = np.unique(_numbers(column, separator))
    return "category" if len(values) <= MAX_WHOLE_VALUES and (values == values.round()).all() else "continuous"


def _numbers(column: Column, separator: str) -> np.ndarray:
    cells = column.cells
    _require_filled(column)
    spellings = list(dict.fromkeys(cells))
    marked = [cell for cell in spellings if "," in cell or "." in cell]
    decimal_comma = not any("." in cell for cell in marked)
    # Files with semicolons come from places where a point may group thousands.
    if marked and (decimal_comma or separator == ";") and all(map(_THOUSANDS.fullmatch, marked)):
        raise column.error(
            marked[0],
            f"is {marked[0]!r}, whose mark could be a decimal mark or group thousands. Save the column without "
            "thousands marks, or with another number of decimals",
        )
    values = {}
    for cell in spellings:
        text = (cell.replace(",", ".") if decimal_comma else cell).replace("\u2212", "-")
        if not NUMBER.fullmatch(text) or not abs(float(text)) < 1e37:
            raise column.error(
                cell,
                f"is {cell!r}, but must be a plain number such as 1234.5. Correct it, or add the column to "
                "task.ignore_columns. To read it as words, set task.continuous_columns to a list without it, such "
                "as []",
            )
        values[cell] = float(text)
    return np.array([values[cell] for cell in cells])


def _category(column: Column) -> tuple[Attribute, str]:
    """Spellings of one value, such as 'Red' and 'red.' or 4 and 4.0, go by the most common of them."""
    cells = column.cells
    _require_filled(column)
    keys = {cell: value_of(cell) for cell, _ in Counter(cells).most_common()}
    usual = {key: cell for cell, key in reversed(keys.items())}
    codes = {key: code for code, key in enumerate(sorted(usual))}
    merged = [f"{cell} as {usual[key]}" for cell, key in keys.items() if usual[key] != cell]
    attribute = Attribute([usual[key] for key in codes], np.array([codes[keys[cell]] for cell in cells]))
    return attribute, f"; read {listed(merged)}" if merged else ""


def _require_filled(column: Column) -> None:
    for cell in dict.fromkeys(column.cells):
        if not cell or MISSING.fullmatch(cell):
            raise column.error(
                cell,
                (f"is {cell!r}, a missing value" if cell else "is empty")
                + ". Fill it in (among words, 'unknown' will do), delete the row, or add the column to "
                "task.ignore_columns",
            )


def _features(sheet: Sheet, categories: dict[str, Attribute], measures: dict[str, np.ndarray]) -> np.ndarray:
    """The categories one-hot, then the continuous columns."""
    rows, width = len(sheet.lines), sum(len(a.values) for a in categories.values()) + len(measures)
    if not width:
        raise UserError(f"{sheet.path} has no column left to describe its rows, besides ids, labels and ignored ones.")
    widest = max(categories, key=lambda name: len(categories[name].values), default=None)
    hint = f" Each value of a category is a feature, and '{widest}' has the most." if widest else ""
    require_size(sheet.path, rows, width, f"Use fewer rows, or task.ignore_columns.{hint}")
    features, start = np.zeros((rows, width), dtype=np.float32), 0
    for attribute in categories.values():
        features[np.arange(rows), start + attribute.codes] = 1
        start += len(attribute.values)
    for column, values in enumerate(measures.values(), start):
        # Without its offset, a column such as a timestamp keeps its digits in float32.
        features[:, column] = values - np.median(values)
    return features
