"""A column of cells as numbers or as a category, and columns as features."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from marl.data.cells import MISSING, NUMBER, value_of
from marl.data.dataset import Attribute, listed, require_size
from marl.data.preparation import Preparation
from marl.data.sheet import Column
from marl.errors import UserError

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def numbers_in(column: Column, separator: str) -> np.ndarray:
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
                f"is {cell!r}, but must be a plain number such as 1234.5, with no unit. Correct it, or add the "
                "column to task.ignore_columns. To read it as words, name it in task.category_columns",
            )
        values[cell] = float(text)
    return np.array([values[cell] for cell in cells])


def category_of(column: Column, literal: bool = False) -> tuple[Attribute, str]:
    """Spellings of one value, such as 'Red' and 'red.' or 4 and 4.0, go by the most common of them.

    With `literal`, a word such as 'null' is a value like any other.
    """
    cells = column.cells
    _require_filled(column, literal)
    keys = {cell: value_of(cell) for cell, _ in Counter(cells).most_common()}
    usual = {key: cell for cell, key in reversed(keys.items())}
    codes = {key: code for code, key in enumerate(sorted(usual))}
    merged = [f"{cell} as {usual[key]}" for cell, key in keys.items() if usual[key] != cell]
    attribute = Attribute([usual[key] for key in codes], np.array([codes[keys[cell]] for cell in cells]))
    return attribute, f"; read {listed(merged)}" if merged else ""


def _require_filled(column: Column, literal: bool = False) -> None:
    fix = "Fill it in (among words, 'unknown' will do), delete the row, or add the column to task.ignore_columns"
    for cell in dict.fromkeys(column.cells):
        if not cell:
            raise column.error(cell, f"is empty. {fix}")
        if MISSING.fullmatch(cell) and not literal:
            raise column.error(
                cell, f"is {cell!r}, a missing value. {fix}. If it is a value, name the column in task.category_columns"
            )


def features_of(
    source: object, categories: Mapping[str, Attribute], measures: Sequence[np.ndarray], offset: Sequence[float]
) -> np.ndarray:
    """The categories one-hot, then the continuous columns less their offsets."""
    if not categories and not measures:
        raise UserError(f"{source} has no column left to describe its rows, besides ids, labels and ignored ones.")
    rows = len(measures[0] if measures else next(iter(categories.values())).codes)
    width = sum(len(a.values) for a in categories.values()) + len(measures)
    widest = max(categories, key=lambda name: len(categories[name].values), default=None)
    hint = f" Each value of a category is a feature, and '{widest}' has the most." if widest else ""
    require_size(source, rows, width, f"Use fewer rows, or task.ignore_columns.{hint}")
    features, start = np.zeros((rows, width), dtype=np.float32), 0
    for attribute in categories.values():
        features[np.arange(rows), start + attribute.codes] = 1
        start += len(attribute.values)
    for column, values in enumerate(measures):
        features[:, start + column] = values - offset[column]
    return features


def features_like(
    source: object, columns: Sequence[Column], like: Preparation, separator: str = ","
) -> tuple[np.ndarray, dict[str, Attribute]]:
    """The features and categories of the columns that a run was trained on. Columns and values match by name."""
    named = {column.name.casefold(): column for column in columns}
    if missing := [name for name, _ in like.columns if name.casefold() not in named]:
        raise UserError(
            f"{source} lacks columns that the run was trained on: {listed(missing, 12)}. Its columns are "
            f"{listed([column.name for column in columns], 12)}. Add or rename them."
        )
    categories, measures = {}, []
    for name, values in like.columns:
        if values is None:
            measures.append(numbers_in(named[name.casefold()], separator))
        else:
            categories[name] = known_category(named[name.casefold()], values)
    return features_of(source, categories, measures, like.offset), categories


def known_category(column: Column, values: Sequence[str]) -> Attribute:
    codes = {value_of(value): code for code, value in enumerate(values)}
    read = {cell: codes.get(value_of(cell)) for cell in dict.fromkeys(column.cells)}
    for cell, code in read.items():
        if code is None:
            raise column.error(
                cell,
                f"is {cell!r}, a value that the run's data did not have ({listed(values, 12)}), so the agents have no "
                "input for it. Correct it, or leave the row out",
            )
    return Attribute(values, np.array([read[cell] for cell in column.cells]))
