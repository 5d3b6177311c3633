"""Figures for a page and for a paper. They touch neither pyplot nor a caller's Matplotlib settings."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from marl.data.cells import printable
from marl.errors import UserError, unknown
from marl.report.comparison import mean_of
from marl.report.tables import number

MAX_POINTS = 200
WIDTH = 9.0
# The first six are Okabe and Ito's, which readers with colour blindness can tell apart.
_PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_PALETTE += ["#332288", "#882255", "#999933", "#555555", "#8c510a", "#44aa99"]
_STYLE: Any = {
    # Labels are users' text, in which $ is a dollar.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    # Publishers refuse the default Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "marl",
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_UNDATED = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}
Colours = Mapping[str, str]


def colours_for(names: Iterable[str]) -> dict[str, str]:
    return {name: _PALETTE[i % len(_PALETTE)] for i, name in enumerate(dict.fromkeys(names))}


@mpl.rc_context(_STYLE)
def save(figure: Figure, path: Path | str) -> None:
    """In the format that the suffix names."""
    figure.savefig(path, dpi=160, metadata=_UNDATED.get(Path(path).suffix))


@mpl.rc_context(_STYLE)
def learning_curves(
    curves: pd.DataFrame, metric: str, panels: str = "stratum", lines: str = "method", colours: Colours | None = None
) -> Figure:
    """The mean of the finished runs with its band. Each other run is a dotted line that ends in a cross.

    Args:
        curves: from `load_results(..., curves=True)`.
        panels, lines: columns that, together, tell the configurations apart.
    """
    if metric not in curves or not curves[metric].count():
        raise unknown("metric", metric, curves.select_dtypes(float).dropna(axis=1, how="all"))
    curves = curves.dropna(subset=metric).astype({panels: str, lines: str})
    if curves.groupby([panels, lines])["configuration"].nunique().max() > 1:
        raise UserError(f"One line would pool several configurations: {panels} and {lines} do not tell them apart.")
    colours = colours or colours_for(curves[lines])
    groups = curves.groupby(panels, sort=False)
    figure, axes = _panels(len(groups), 2.7, extra=0.25 * math.ceil(curves[lines].nunique() / 3))
    for ax, (title, panel) in zip(axes, groups, strict=True):
        for name, own in panel.groupby(lines, sort=False):
            _curve(ax, own, metric, colours[name])
        ax.set(title=_text(title), xlabel="frames", xlim=(0, None))
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.locator_params("x", nbins=5)
        ax.grid()
        if ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            ax.set_ylabel(_text(f"validation {metric}"))
        if metric == "success":
            ax.set_ylim(-0.02, 1.02)
    _legend(figure, curves[lines].unique(), colours)
    return figure


def _curve(ax: Axes, runs: pd.DataFrame, metric: str, colour: str) -> None:
    finished = runs["status"] == "finished"
    for _, own in runs[~finished].groupby("run"):
        ax.plot(own["frames"], own[metric], ":x", color=colour, linewidth=1, markevery=[-1])
    if finished.any():
        seeds = runs[finished].pivot(index="frames", columns="run", values=metric)
        # A resumed run has a validation where it once ended, which the other seeds lack.
        seeds = seeds.interpolate("index", limit_area="inside")
        seeds = seeds.iloc[np.unique(np.linspace(0, len(seeds) - 1, MAX_POINTS).round().astype(int))]
        middle, low, high = np.transpose([mean_of(row, metric) for _, row in seeds.iterrows()])
        frames = seeds.index.to_numpy(float)
        ax.fill_between(frames, low, high, color=colour, alpha=0.17, linewidth=0)
        ax.plot(frames, middle, color=colour, linewidth=1.7, marker="o" if len(frames) == 1 else "")


@mpl.rc_context(_STYLE)
def intervals(table: pd.DataFrame, seeds: pd.DataFrame, axis: str, panels: str, lines: str, colours: Colours) -> Figure:
    """Each row's `iqm` with its interval, over a dot for the `score` of each of its `seeds`."""
    groups, names = table.groupby(panels, sort=False), list(table[lines].unique())
    figure, axes = _panels(len(groups), 0.9 + 0.36 * len(names))
    for ax, (title, panel) in zip(axes, groups, strict=True):
        for _, row in panel.iterrows():
            y, colour = names.index(row[lines]), colours[row[lines]]
            scores = seeds["score"][(seeds[panels] == title) & (seeds[lines] == row[lines])].dropna()
            ax.barh(y, row["iqm_high"] - row["iqm_low"], 0.55, row["iqm_low"], color=colour, alpha=0.3)
            ax.vlines(row["iqm"], y - 0.34, y + 0.34, color=colour, linewidth=2.2)
            ax.plot(scores, y + np.linspace(-0.2, 0.2, len(scores) + 2)[1:-1], ".", color=colour, markersize=4)
            if missing := row["runs"] - row["scored"]:
                place = ax.get_yaxis_transform()
                ax.text(0.01, y - 0.3, f"{missing} missing", transform=place, color="#b3261e", size=7.5)
        first = ax.get_subplotspec().is_first_col()  # type: ignore[union-attr]
        ax.set_yticks(range(len(names)), [_text(name) * first for name in names])
        ax.set(title=_text(title), xlabel=_text(axis), ylim=(len(names) - 0.5, -0.7))
        ax.use_sticky_edges = False
        ax.locator_params("x", nbins=5)
        ax.tick_params("y", length=0)
        ax.grid(axis="x")
    return figure


@mpl.rc_context(_STYLE)
def performance_profiles(table: pd.DataFrame, axis: str, colours: Colours, sign: int = 1) -> Figure:
    """Draw the share of runs that reach each score. With a `sign` of -1, lower scores are better."""
    side: Any = "pre" if sign > 0 else "post"
    figure, (ax,) = _panels(1, 3.0, extra=0.25 * math.ceil(table["method"].nunique() / 3))
    for name, own in table.groupby("method", sort=False):
        x, colour = own["threshold"], colours[name]
        ax.fill_between(x, own["share_low"], own["share_high"], step=side, color=colour, alpha=0.12, linewidth=0)
        ax.step(x, own["share"], where=side, color=colour, linewidth=1.7)
    ax.set(xlabel=_text(axis, 60), ylabel="share of runs that reach it", ylim=(-0.02, 1.02))
    ax.grid()
    _legend(figure, table["method"].unique(), colours)
    return figure


@mpl.rc_context(_STYLE)
def heat_map(grid: pd.DataFrame, keys: Sequence[str], scale: str) -> Figure:
    """`grid` has a `row`, a `column`, a `colour` and an `iqm` for each configuration."""
    colour = grid.pivot(index="row", columns="column", values="colour").sort_index().sort_index(axis=1)
    figure = Figure((min(3 + 1.2 * colour.shape[1], 16), 1.1 + 0.6 * len(colour)))
    ax = figure.subplots()
    mesh = ax.pcolormesh(np.ma.masked_invalid(colour.to_numpy()), cmap="Blues", edgecolors="white", linewidth=2)
    figure.colorbar(mesh, label=_text(scale, 24)).outline.set_visible(False)
    for _, cell in grid.iterrows():
        x, y = colour.columns.get_loc(cell["column"]) + 0.5, colour.index.get_loc(cell["row"]) + 0.5
        count = f"\n{cell['scored']} of {cell['runs']} runs" * (cell["scored"] < cell["runs"])
        ink = "white" if np.greater(mesh.norm(cell["colour"]), 0.6) else "black"
        ax.text(x, y, number(cell["iqm"]) + count, ha="center", va="center", color=ink)
    ax.set_yticks(np.arange(len(colour)) + 0.5, [_text(name) for name in colour.index])
    ax.set_xticks(np.arange(colour.shape[1]) + 0.5, [_text(name, 16) for name in colour.columns])
    ax.set(ylabel=_text(keys[0]), xlabel=_text(keys[1]), ylim=(len(colour), 0), frame_on=False)
    ax.tick_params(length=0)
    return figure


def _panels(count: int, height: float, extra: float = 0.0) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH if count > 1 else WIDTH * 0.72, height * rows + extra))
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _legend(figure: Figure, names: Sequence[str], colours: Colours) -> None:
    handles = [Line2D([], [], color=colours[name], linewidth=2.5) for name in names]
    columns = max(1, min(4, int(figure.get_figwidth() * 13 / (min(40, max(map(len, names))) + 6))))
    figure.legend(handles, [_text(name, 40) for name in names], loc="outside lower center", ncols=columns)


def _text(text: str, width: int = 34) -> str:
    return textwrap.fill(printable(text), width, max_lines=4, placeholder="...", break_on_hyphens=False)
