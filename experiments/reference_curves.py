"""A benchmark's learning curves, marl's beside those of JaxMARL's own baseline script on the same machine.

    python -m experiments.reference_curves NAME marl --metric train/success task=smax model=gru seeds=[0,1,2,3,4]
    python -m experiments.reference_curves NAME jaxmarl --python VENV/bin/python --checkout JaxMARL \\
        --metric win_rate --frames 1e6 MAPPO/mappo_rnn_smax.py MAP_NAME=2s3z

Each command trains, and replaces its own curves in experiments/curves/NAME.csv. NAME.json has the commands and the
machines, and NAME.png shows all: the median and the range of the seeds.
"""

import argparse
import json
import math
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pandas as pd
import yaml
from matplotlib.figure import Figure

FOLDER = Path(__file__).with_name("curves")
LOGGER = Path(__file__).parent / "benchmarks/drivers/log_jaxmarl.py"
POINTS = 25
"""The most points of a seed's curve. Each is the mean of the rows since the one before."""


def train_marl(options: argparse.Namespace) -> tuple[str, dict[int, pd.DataFrame]]:
    """Return the command, and each seed's metrics."""
    folder = options.run_dir or Path("runs/curves", options.name, options.label)
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "marl", "train", *options.overrides, f"run_dir={folder}"], check=True)
    logs = {}
    for path in sorted(folder.rglob("metrics.jsonl")):
        config = yaml.safe_load(path.with_name("config.yaml").read_text())
        require_made_by(options.overrides, config, path.parent)
        logs[config["seed"]] = pd.read_json(path, lines=True)
    if not logs:
        raise SystemExit(f"{folder} holds no run. Delete it, or name another with --run-dir.")
    return shlex.join(["marl", "train", *options.overrides]), logs


def require_made_by(overrides: list[str], stored: dict, folder: Path) -> None:
    from marl.config.compose import compose
    from marl.config.schema import RunConfig

    wanted = json.loads(json.dumps(RunConfig.from_dict(compose(overrides)).to_dict()))
    if differing := [key for key in ("task", "algo", "model", "num_envs") if wanted[key] != stored[key]]:
        raise SystemExit(f"The run in {folder} has another {differing[0]} than this command. Name another --run-dir.")


def train_jaxmarl(options: argparse.Namespace) -> tuple[str, dict[int, pd.DataFrame]]:
    script, logs = options.checkout.absolute() / "baselines" / options.script, {}
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "log.jsonl")
            arguments = [out, str(options.frames), script, *options.overrides, f"++SEED={seed}"]
            subprocess.run([options.python.absolute(), LOGGER, *arguments], cwd=folder, check=True)
            logs[seed] = pd.read_json(out, lines=True).rename(columns={"env_step": "frames"})
    return shlex.join(["python", f"baselines/{options.script}", *options.overrides]), logs


def curve(log: pd.DataFrame, metric: str) -> pd.DataFrame:
    if metric not in log:
        raise SystemExit(f"The run has no metric '{metric}'. Choose from: {', '.join(log.columns)}.")
    # Rows without the metric count too, so that all seeds have their points at the same frames.
    rows = log.groupby("frames", as_index=False)[metric].mean()
    bins = rows.groupby([i * POINTS // len(rows) for i in range(len(rows))])
    points = {"frames": bins["frames"].max().astype(int), "score": bins[metric].mean().round(4)}
    return pd.DataFrame(points).dropna()


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"


def store(path: Path, label: str, facts: dict[str, str], logs: dict[int, pd.DataFrame]) -> None:
    """Replace the curves with this label in the files that `path` names without their suffix, and draw anew."""
    table, about, picture = (path.with_name(f"{path.name}.{suffix}") for suffix in ("csv", "json", "png"))
    curves = pd.concat(curve(log, facts["metric"]).assign(label=label, seed=seed) for seed, log in logs.items())
    everything = {label: facts}
    if table.exists():
        curves = pd.concat([pd.read_csv(table, dtype={"label": str}).query("label != @label"), curves])
        everything = json.loads(about.read_text()) | everything
    path.parent.mkdir(parents=True, exist_ok=True)
    curves[["label", "seed", "frames", "score"]].to_csv(table, index=False)
    about.write_text(json.dumps(everything, indent=1) + "\n")
    figure(path.name, curves, everything).savefig(picture, dpi=80, bbox_inches="tight")


def figure(name: str, curves: pd.DataFrame, facts: dict[str, dict[str, str]]) -> Figure:
    drawing, captions = Figure((7, 3.5)), []
    axes = drawing.add_subplot(title=name, xlabel="frames", ylabel="score")
    for label, own in facts.items():
        rows = curves[curves["label"] == label]
        scores = rows.groupby("frames")["score"].agg(["min", "median", "max"])
        axes.plot(scores.index, scores["median"], label=f"{label}, n = {rows['seed'].nunique()}")
        axes.fill_between(scores.index, scores["min"], scores["max"], alpha=0.2)
        captions.append(textwrap.fill(f"{label}: {own['metric']} of {own['command']}; {own['machine']}", 110))
    axes.legend()
    drawing.text(0.05, -0.04, "\n".join(captions), size=8, va="top", parse_math=False)
    return drawing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="of the benchmark, and so of its files")
    libraries = parser.add_subparsers(required=True)
    ours, theirs = libraries.add_parser("marl"), libraries.add_parser("jaxmarl")
    ours.set_defaults(train=train_marl, label="marl")
    ours.add_argument("--run-dir", type=Path, help="where to train. A run of this command that is there is only read")
    theirs.set_defaults(train=train_jaxmarl, label="JaxMARL")
    theirs.add_argument("--python", type=Path, required=True, help="of a venv with jaxmarl")
    theirs.add_argument("--checkout", type=Path, required=True, help="of JaxMARL's repository")
    theirs.add_argument("--seeds", type=lambda text: [int(x) for x in text.split(",")], default=[0], help="as 0,1,2")
    theirs.add_argument("--frames", type=float, default=math.inf, help="stop there, with the whole run's schedules")
    theirs.add_argument("script", help="below baselines/")
    for library in (ours, theirs):
        library.add_argument("--metric", required=True, help="the name under which the score is logged")
        library.add_argument("--label", default=argparse.SUPPRESS, help="of the curves. By default the library's name")
        library.add_argument("--machine", default=machine(), help="give it if you train on a GPU")
        library.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    command, logs = options.train(options)
    facts = {"command": command, "metric": options.metric, "machine": options.machine}
    store(FOLDER / options.name, options.label, facts, logs)


if __name__ == "__main__":
    main()
