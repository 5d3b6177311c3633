"""One table as CSV, as LaTeX and as cells for a page. A user's text stays text in each."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from marl.analysis.utterances import protected
from marl.data.cells import printable

NO_VALUE = "\N{EN DASH}"
_HEADINGS = {
    "scored": "With a result",
    "tested_on": "Tested on",
    "held_out_partner": "Held-out partner",
    "pairs": "Pairs of seeds",
    "iqm": "IQM",
    "iqm_all_runs": "IQM, missing runs last",
    "succeed": "Share that succeed",
    "probability": "Probability of improvement",
}
_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    # After the \\ that ends a row, [ and * would be read as its options.
    | {c: f"{{{c}}}" for c in "[]*-"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "'": r"\textquotesingle{}"}
    | {'"': r"\texttt{\char34}", NO_VALUE: "--"}
)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Numbers at full precision. Text that a spreadsheet would run gets a leading apostrophe."""

    def column(cells: pd.Series) -> Iterable[object]:
        texts = [cell for cell in cells.unique() if isinstance(cell, str)]
        written = dict(zip(texts, protected(texts, blanks=True), strict=True))
        return cells.map(lambda cell: written.get(cell, cell)) if texts else cells

    # With the byte-order mark, spreadsheets know that it is UTF-8.
    header = list(protected(list(table.columns), blanks=True))
    table.apply(column).to_csv(path, header=header, index=False, encoding="utf-8-sig")


def write_latex(table: pd.DataFrame, path: Path) -> None:
    """A `tabular` to `\\input`. Its rules need the package booktabs."""
    texts = cells(table)
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in texts)
    lines = [rf"\begin{{tabular}}{{{'l' * len(texts[0])}}}", r"\toprule", header, r"\midrule", *rows]
    path.write_text("\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]), encoding="utf-8")


def cells(table: pd.DataFrame) -> list[list[str]]:
    """The header and rows as a reader sees them, with `x`, `x_low` and `x_high` in one cell."""
    ends = {f"{name}_{end}" for name in table for end in ("low", "high") if pd.api.types.is_float_dtype(table[name])}
    columns = []
    for name in (name for name in table if name not in ends):
        own = table[name]
        if f"{name}_low" in ends and f"{name}_low" in table:
            texts = list(map(interval, own, table[f"{name}_low"], table[f"{name}_high"]))
        else:
            form = number if pd.api.types.is_float_dtype(own) else str
            texts = [NO_VALUE if pd.isna(cell) else form(cell) for cell in own]
        columns.append([printable(text) for text in (str(name), *texts)])
    return [list(row) for row in zip(*columns, strict=True)]


def with_headings(table: pd.DataFrame) -> pd.DataFrame:
    """For a table whose column names are ours, not a user's."""

    def heading(name: str) -> str:
        stem = re.sub(r"_(low|high)$", "", name)
        return _HEADINGS.get(stem, stem.capitalize()) + name.removeprefix(stem)

    return table.rename(columns=heading)


def interval(value: float, low: float, high: float) -> str:
    return number(value) if np.isnan(low) else f"{number(value)} [{number(low)}, {number(high)}]"


def number(value: float) -> str:
    if np.isnan(value):
        return NO_VALUE
    size = abs(value)
    text = f"{value:.2g}" if 1e-9 < size < 0.001 else f"{value:z.{3 if size < 10 else 2 if size < 100 else 1}f}"
    return re.sub("^-", "\N{MINUS SIGN}", text)


def _latex(text: str) -> str:
    return text.translate(_LATEX).replace("\N{MINUS SIGN}", "$-$")
