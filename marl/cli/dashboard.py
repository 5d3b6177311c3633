"""`marl dashboard`: a wandb workspace for the runs that `logger=wandb` writes."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from marl.errors import UserError, import_extra
from marl.runs.wandb_client import logged_in, session_mode, within

TIMEOUT = 60
CURVES = {
    "validation": ("validation/return", "validation/success", "validation/length"),
    "train": ("train/return", "train/success"),
}
PATTERNS = {
    "language": {
        name: f"^language/(.*/)?{name}$"
        for name in ("topsim", "posdis", "bosdis", "mutual_information", "entropy", "distinct", "length")
    },
    "update": {"losses": "^update/loss", "entropy": "^update/entropy", "gradients": "^update/.*norm"},
}
"""Names that depend on the speakers and on the algorithm."""


def run_dashboard(arguments: Namespace) -> None:
    if arguments.out:
        # The only way that wandb-workspaces has to serialise a workspace with no server.
        spec = _workspace("", arguments.project)._to_model().spec
        try:
            with Path(arguments.out).open("x", encoding="utf-8") as file:
                file.write(spec.model_dump_json(by_alias=True, exclude_none=True, indent=2) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {arguments.out}: {error.strerror}. Give --out a new file.") from None
        print(f"Wrote {arguments.out}")
        return
    if (mode := session_mode()) != "online":
        fix = "Unset WANDB_MODE" if os.environ.get("WANDB_MODE") else "Run `wandb online`"
        raise UserError(f"wandb is {mode}. {fix}, or write the workspace as JSON with --out FILE.json.")
    if not logged_in():
        raise UserError(
            "Saving a workspace needs a wandb login. Run `wandb login`, or write the workspace as JSON with "
            "--out FILE.json."
        )
    import wandb

    workspace = _workspace(arguments.entity or "", arguments.project)

    def save() -> str:
        workspace.entity = workspace.entity or wandb.Api().default_entity
        return workspace.save().url

    try:
        print(f"Saved the workspace: {within(TIMEOUT, save)}")
    except Exception as error:
        raise UserError(
            f"wandb did not save the workspace: {error}. Check the connection, --entity and --project; a project "
            "exists once a run has been sent to it."
        ) from error


def _workspace(entity: str, project: str) -> Any:
    ws = import_extra("wandb_workspaces.workspaces", "dashboard")
    wr = import_extra("wandb_workspaces.reports.v2", "dashboard")
    over_seeds = {"groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
    panels = {
        section: [wr.LinePlot(title=name, x="frames", y=[name], **over_seeds) for name in names]
        for section, names in CURVES.items()
    }
    panels["test"] = [wr.BarPlot(title=name, metrics=[name], **over_seeds) for name in ("test/return", "test/success")]
    panels["examples"] = [
        wr.MediaBrowser(title="episodes", media_keys=["examples/episodes"]),
        *(wr.WeavePanelSummaryTable(table_name=f"examples/{name}") for name in ("lexicon", "rounds")),
    ]
    for section, patterns in PATTERNS.items():
        panels[section] = [
            wr.LinePlot(title=title, x="frames", metric_regex=pattern, **over_seeds)
            for title, pattern in patterns.items()
        ]
    return ws.Workspace(
        entity=entity,
        project=project,
        name="marl",
        sections=[ws.Section(name=name, panels=shown, is_open=True) for name, shown in panels.items()],
        settings=ws.WorkspaceSettings(x_axis="frames"),
        runset_settings=ws.RunsetSettings(groupby=[ws.Metric("Group")]),
    )
