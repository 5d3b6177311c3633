"""`marl report`: one self-contained page, with its figures and tables beside it."""

import base64
import importlib.metadata
import io
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from marl.data.cells import printable
from marl.data.utterances import MEANING
from marl.report import figures, tables
from marl.report.comparison import MAX_SHOWN, Comparison
from marl.report.out_folder import PAGE, replacing
from marl.report.results import UNKNOWN, Folder, read_study

MAX_ENTRIES = 64
"""Of a lexicon, on the page."""
MAX_GRID = 20


def write_report(
    folders: Sequence[Folder],
    out: Folder,
    metric: str | None = None,
    threshold: float | None = None,
    play: bool = True,
    trust_code: bool = False,
) -> Comparison:
    """`play` is whether to load policies, for lexicons and cross-play."""
    with replacing(Path(out).expanduser()) as draft:
        comparison = Comparison(read_study(folders), metric, threshold)
        page = _Page(comparison, draft)
        page.scores()
        page.across_tasks()
        page.runs()
        page.write(folders, page.playbacks(trust_code) if play else None)
    return comparison


def _as_jpeg(path: str) -> str:
    """In base64. As PNG, a sheet of photographs would add megabytes to the page."""
    with Image.open(path) as image, io.BytesIO() as file:
        image.save(file, "JPEG", quality=88)
        return base64.b64encode(file.getvalue()).decode()


class _Page:
    """Writes each table and figure to `folder`, and keeps what the template shows of it under the file's stem."""

    def __init__(self, comparison: Comparison, folder: Path) -> None:
        self.comparison, self.folder = comparison, folder
        self.tables: dict[str, list[list[str]]] = {}
        self.figures: dict[str, str] = {}
        self.notes = list(comparison.warnings())
        runs = comparison.runs
        self.scale = "normalised " * comparison.normalised + comparison.metric
        self.methods = [*comparison.methods, *comparison.partial][:MAX_SHOWN]
        self.colours = figures.colours_for(runs["method"][runs["method"].isin(self.methods)])

    def scores(self) -> None:
        comparison, study = self.comparison, self.comparison.study
        table = comparison.by_configuration
        # The page's header says what all were tested on, unless that differs.
        hidden = ["stratum", "method"] if len(comparison.things) > 1 else ["stratum", "method", "tested_on"]
        self._table("scores", table, hidden=hidden)
        if len(details := comparison.details()):
            self._table("details", details)
        if len(language := comparison.language()):
            tables.write_csv(language, self.folder / "language.csv")
            texts = language.assign(
                text=list(map(tables.interval, *(language[f"mean{x}"] for x in ("", "_low", "_high"))))
            )
            wide = texts.pivot_table("text", "configuration", "metric", "first", sort=False)
            self._table("language", wide.reset_index(), own_names=True, csv=False)
        runs = comparison.runs[comparison.runs["stratum"] != UNKNOWN]
        if runs.empty:
            return
        panels, lines = "stratum", "method"
        if runs["method"].nunique() == 1 and runs["stratum"].nunique() > runs["task"].nunique():
            # A sweep over a game's own keys reads best as one panel for the game.
            panels, lines = "task", "stratum"
        names = self.methods if lines == "method" and self.methods else runs[lines].unique()[:MAX_SHOWN]
        shown = runs[runs[lines].isin(names) & runs[panels].isin(runs[panels].unique()[:MAX_SHOWN])]
        if len(shown) < len(runs) and max(runs[panels].nunique(), runs[lines].nunique()) > MAX_SHOWN:
            self.notes.append(
                f"Figures and pairs show at most {MAX_SHOWN} methods, the best by mean rank, and the first "
                f"{MAX_SHOWN} tasks. The tables of scores have all."
            )
        colours = figures.colours_for(shown[lines])
        curves = study.curves[study.curves["run"].isin(shown["run"])]
        if comparison.metric in curves and curves[comparison.metric].count():
            self._figure("curves", figures.learning_curves(curves, comparison.metric, panels, lines, colours), "png")
        if sides := [name for name in comparison.sides if name in curves]:
            parts = [
                curves.assign(**{"return": curves[name], panels: f"{name.removeprefix('return/')}: " + curves[panels]})
                for name in sides[:MAX_SHOWN]
            ]
            self._figure(
                "group_curves", figures.learning_curves(pd.concat(parts), "return", panels, lines, colours), "png"
            )
        if len(scored := shown[shown["stratum"].isin(comparison.strata)]):
            rows = table.merge(scored[["configuration", "task"]].drop_duplicates("configuration"))
            self._figure("scores", figures.intervals(rows, scored, comparison.metric, panels, lines, colours))
        if (grid := comparison.grid()) is not None:
            if grid[["row", "column"]].nunique().max() <= MAX_GRID:
                self._figure("heat_map", figures.heat_map(grid, study.keys, f"IQM of {self.scale}"))
            else:
                self.notes.append(f"There is no heat map, as a key takes more than {MAX_GRID} values.")

    def across_tasks(self) -> None:
        comparison = self.comparison
        if len(improvements := comparison.improvements()):
            self._table("improvement", improvements)
        if not comparison.methods:
            return
        profiles = comparison.profiles()
        tables.write_csv(profiles, self.folder / "profiles.csv")
        shown = profiles[profiles["method"].isin(self.methods)]
        self._figure("profiles", figures.performance_profiles(shown, self.scale, self.colours, comparison.sign))
        if len(comparison.strata) > 1:
            self._table("across_tasks", table := comparison.across_tasks())
            rows = table[table["method"].isin(self.methods)].assign(panel="")
            seeds = comparison.runs.assign(panel="", score=comparison.runs["common"])
            self._figure("across_tasks", figures.intervals(rows, seeds, self.scale, "panel", "method", self.colours))

    def runs(self) -> None:
        study, runs = self.comparison.study, self.comparison.runs
        tables.write_csv(study.runs, self.folder / "runs.csv")
        tables.write_csv(study.curves, self.folder / "curves.csv")
        troubled = runs[(runs["status"] != "finished") | (runs["problem"] != "")]
        for name, rows, last in (("runs", runs, "score"), ("troubled", troubled, "problem")):
            columns = ["run", "configuration", "seed", "status", "frames", last]
            self.tables[name] = tables.cells(tables.with_headings(rows[columns]))
        if len((differences := self.comparison.differences()).columns) > 1:
            self._table("settings", differences, own_names=True)

    def playbacks(self, trust_code: bool) -> list[dict[str, Any]]:
        runs = self.comparison.study.runs
        groups = list(runs[runs["status"] == "finished"].groupby("configuration", sort=False))
        if not groups:
            return []
        # The only parts that need torch.
        from marl.evaluation.crossplay import means_in_words
        from marl.report.playback import playback
        from marl.report.strangers import with_strangers

        if len(groups) > MAX_SHOWN:
            self.notes.append(f"Lexicons and cross-play are those of the first {MAX_SHOWN} configurations.")
        parts, pairings = [], []
        for i, (name, own) in enumerate(groups[:MAX_SHOWN], 1):
            found = playback(own, self.folder / f"messages_{i}.csv", trust_code)
            part: dict[str, Any] = {"name": name, "number": i, **vars(found)}
            if found.language:
                part["speakers"] = self._speakers(found.language, i)
                if drift := found.language.get("drift"):
                    self._table(f"drift_{i}", pd.DataFrame(drift["measures"].items(), columns=["measure", "value"]))
                    if drift["rounds"]:
                        self._table(f"rounds_{i}", pd.DataFrame(drift["rounds"]))
            if found.crossplay:
                metric = self.comparison.metric
                if metric == "return" or metric not in found.crossplay:
                    metric = "return/row" if "ratings" in found.crossplay else "return"
                part["metric"] = metric
                if "ratings" in found.crossplay:
                    rated = pd.DataFrame(found.crossplay["ratings"]).set_axis(["elo", "elo_low", "elo_high"], axis=1)
                    self._table(f"ratings_{i}", rated.assign(seed=found.seeds)[["seed", *rated]])
                result = found.crossplay[metric]
                part["matrix"] = result["matrix"]
                counts = {"configuration": name, "metric": metric, "seeds": len(found.seeds)}
                counts["episodes"] = found.crossplay["episodes"]
                pairings.append(counts | means_in_words(result))
            parts.append(part)
        if pairings:
            self._table("crossplay", pd.DataFrame(pairings))
        playable = [(name, own) for (name, own), part in zip(groups, parts, strict=False) if not part["notes"]]
        strangers, notes = with_strangers(dict(playable), self.comparison.metric, trust_code)
        self.notes += notes
        if len(strangers):
            self._table("held_out_partners", strangers)
        return parts

    def _speakers(self, language: dict[str, Any], number: int) -> list[dict[str, Any]]:
        speakers = []
        for i, (name, speaker) in enumerate(language["speakers"].items(), 1):
            entries = speaker["lexicon"]
            rows = [[*e["meaning"].values(), e["message"], e["count"], e["share"]] for e in entries]
            ours = ["message", "count", "share"]
            prefix = MEANING * any(own in ours for own in language["attributes"])
            header = [prefix + own for own in language["attributes"]] + ours
            lexicon, stem = pd.DataFrame(rows, columns=header), f"lexicon_{number}_{i}"
            frequent = lexicon.nlargest(MAX_ENTRIES, "count").sort_index()
            tables.write_csv(lexicon, self.folder / f"{stem}.csv")
            self._table(stem, frequent, own_names=True, csv=False)
            metrics = pd.DataFrame(
                {"Metric": list(speaker["metrics"])}
                | {
                    heading: pd.Series([own[key] for own in speaker["metrics"].values()], dtype=float)
                    for heading, key in (("Value", "value"), ("Permuted", "baseline"))
                }
            )
            speakers.append({"name": name, "stem": stem, "entries": len(entries), "metrics": tables.cells(metrics)})
            if sheet := language["contact_sheets"].get(name):
                speakers[-1]["sheet"] = {"stem": Path(sheet).stem, "jpeg": _as_jpeg(sheet)}
        return speakers

    def write(self, folders: Sequence[Folder], playbacks: list[dict[str, Any]] | None) -> None:
        jinja = jinja2.Environment(
            loader=jinja2.PackageLoader("marl.report", ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        jinja.filters |= {"number": tables.number, "printable": printable}
        comparison = self.comparison
        choices = {key: own.dropna().unique() for key, own in comparison.runs.filter(["task", "algo"]).items()}
        text = jinja.get_template("page.html").render(
            c=comparison,
            folders=[str(folder) for folder in folders],
            statuses=Counter(comparison.runs["status"]),
            shared=[f"{key}={own[0]}" for key, own in choices.items() if len(own) == 1],
            configurations=comparison.runs["configuration"].nunique(),
            notes=list(dict.fromkeys(self.notes)),
            tables=self.tables,
            figures=self.figures,
            playbacks=playbacks,
            files=sorted(file.name for file in self.folder.iterdir()),
            version=importlib.metadata.version("marl-lab"),
        )
        (self.folder / PAGE).write_text(text, encoding="utf-8")

    def _table(
        self, stem: str, table: pd.DataFrame, hidden: Sequence[str] = (), own_names: bool = False, csv: bool = True
    ) -> None:
        if csv:
            tables.write_csv(table, self.folder / f"{stem}.csv")
        if "iqm_all_runs" in table and table["scored"].equals(table["runs"]):
            hidden = (*hidden, "scored", "iqm_all_runs")
        table = table.drop(columns=list(hidden))
        table = table if own_names else tables.with_headings(table)
        tables.write_latex(table, self.folder / f"{stem}.tex")
        self.tables[stem] = tables.cells(table)

    def _figure(self, stem: str, figure: Figure, *more_formats: str) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            for suffix in ("pdf", "svg", *more_formats):
                figures.save(figure, self.folder / f"{stem}.{suffix}")
        for warning in caught:
            glyph = "missing from font" in str(warning.message)
            lack = "The font of the PDF and PNG figures lacks some characters of the labels, which show as boxes."
            self.notes.append(lack if glyph else f"Drawing {stem}.pdf: {warning.message}")
        drawing = self.folder / f"{stem}.svg"
        self.figures[stem] = base64.b64encode(drawing.read_bytes()).decode()
        drawing.unlink()
