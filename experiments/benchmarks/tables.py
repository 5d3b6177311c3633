"""From the raw results to Markdown."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Any

from .commands import commands_table
from .markdown import spread, table, verdict
from .processes import Result
from .release import curves_table
from .workloads import COLD, GOAL, OURS, SOONER, WORKLOADS

Speed = Mapping[str, Mapping[str, Any]]
"""For each workload, what `Bench.speed` returned."""


def report(results: Mapping[str, Any]) -> str:
    machine, speed = results["machine"], results.get("speed")
    versions = {OURS: machine["versions"]}
    versions |= {r["who"]: r["versions"] for own in (speed or {}).values() for r in own["runs"] if "versions" in r}
    listed = (f"{who} with {', '.join(f'{name} {v}' for name, v in own.items())}" for who, own in versions.items())
    parts = [f"{machine['cpu']}, {machine['cores']} cores, Python {machine['python']}; {'; '.join(listed)}."]
    if speed:
        parts += ["## Ratios", ratios_table(speed), *compile_ratios(speed), "## Runs", runs_table(speed), notes(speed)]
    if results.get("commands"):
        parts += ["## Commands", commands_table(results["commands"])]
    if results.get("curves"):
        parts += ["## Learning beside the release", curves_table(results["curves"])]
    if results.get("accuracy"):
        parts += [f"## Time to {GOAL:.0%} accuracy on words", accuracy_table(results["accuracy"])]
        parts += [] if results["tune"] else [sooner(results["accuracy"])]
    if results.get("scaling"):
        parts += ["## Ten times the job", scaling_table(results["scaling"])]
    return "\n\n".join(parts)


def ratios(ours: Sequence[Result], theirs: Sequence[Result]) -> list[float]:
    """Within each repeat that both finished, since a machine's speed drifts between repeats."""
    rates = {run["repeat"]: run["rate"] for run in theirs if "rate" in run}
    return [run["rate"] / rates[run["repeat"]] for run in ours if "rate" in run and run["repeat"] in rates]


def ratios_table(speed: Speed) -> str:
    columns = list(dict.fromkeys(run["column"] for own in speed.values() for run in own["runs"] if run["column"]))
    rows = []
    for name, own in speed.items():
        runs = _grouped(own["runs"], "who", "seeds", "column")
        for target in WORKLOADS[name].targets:
            theirs = runs[target.peer, 1, None]
            cells = []
            for column in columns:
                found = ratios(runs[OURS, target.seeds, column], theirs)
                cells.append(spread(found, ".2f") if found else _lack(runs[OURS, target.seeds, column], theirs))
            found = ratios(runs[OURS, target.seeds, target.column], theirs)
            outcome = verdict(median(found), target.ratio) if found else "not measured"
            peer, aim = target.peer, f"{target.ratio:g}" + f" {target.column}" * (target.column != "default")
            rows.append([_with_seeds(name, target.seeds), peer, *cells, aim, outcome])
    method = (
        "marl's rate, summed over its seeds, over the peer's in the same repeat: the median, and the range if it was "
        "repeated. Peers run in fp32. Targets are for the default column, unless they name another."
    )
    return f"{method}\n\n{table(['Workload', 'Against', *columns, 'Target', 'Result'], rows)}"


def compile_ratios(speed: Speed) -> list[str]:
    """A line for each limit on the first compile. Both sides' first repeats begin with empty caches."""
    lines = []
    for name, own in speed.items():
        runs = _grouped(own["runs"], "who", "seeds", "column")
        for target in WORKLOADS[name].compile_limits:
            sides = (runs[OURS, target.seeds, target.column], runs[target.peer, 1, None])
            ours, theirs = (side[0].get("compile_seconds") if side else None for side in sides)
            found = "not measured"
            if ours and theirs:
                found = (
                    f"{ours:.1f} s over {theirs:.1f} s is {ours / theirs:.2f}, {verdict(target.ratio, ours / theirs)}"
                )
            lines.append(f"Compiling {name} with empty caches, at most {target.ratio:g} times {target.peer}: {found}.")
    return lines


def runs_table(speed: Speed) -> str:
    rows = []
    for name, own in speed.items():
        workload, algo = WORKLOADS[name], own["config"]["algo"]
        for (who, seeds, column), runs in _grouped(own["runs"], "who", "seeds", "column").items():
            label, good = [_with_seeds(name, seeds), f"{who} {column or ''}".strip()], [r for r in runs if "rate" in r]
            rows += [[*label, problem] for problem in dict.fromkeys(r["problem"] for r in runs if "problem" in r)]
            if not good:
                continue
            first, rates, share = good[0], [run["rate"] for run in good], ""
            if who == OURS:
                label[1] += f" ({first['precision']}, {'compiled' if first['compile'] else 'eager'})"
                if "same_as" in first:
                    rows.append([*label, f"the {first['same_as']} run"])
                    continue
                flops = median(rates) * own["cost"]["flops"] / (own["config"]["num_envs"] * algo["steps"])
                share = f"{flops / own['peak'][first['precision']]:.0%}"
                updates = algo.get("updates", algo.get("epochs", 1) * algo.get("minibatches", 1))
                first = first | {"parameters": own["cost"]["parameters"], "updates": updates}
            rows.append(
                [
                    *label,
                    f"{spread([rate / workload.frames_per_unit for rate in rates], ',.0f')} {workload.unit}/s",
                    f"{first['parameters']:,}",
                    str(first["updates"]),
                    _seconds(good, "start_up_seconds"),
                    _seconds(good[:1], "compile_seconds"),
                    _seconds(good[1:], "compile_seconds"),
                    f"{max(run['peak_mb'] for run in good):,.0f}",
                    share,
                ]
            )
    compiles = ["Compile, empty caches (s)", "Compile, warm (s)"]
    header = ["Workload", "Run", "Rate", "Parameters", "Updates an iteration", "Start-up (s)", *compiles]
    return table([*header, "Peak memory (MB)", "Share of torch's matrix peak"], rows)


def notes(speed: Speed) -> str:
    peaks = {own["threads"]: own["peak"] for own in speed.values()}
    lines = [
        "Rates leave out start-up, compiling, evaluation, the writing of logs and, but for JaxMARL, the first "
        "iteration. marl is a new process in every repeat; a peer's process is kept. JaxMARL always compiles cold.",
        *(
            f"Matrix peak with {threads} thread{'s' * (threads > 1)}: "
            + ", ".join(f"{flops / 1e9:.0f} GFLOP/s in {precision}" for precision, flops in peak.items() if flops)
            + "."
            for threads, peak in peaks.items()
        ),
        *dict.fromkeys(line for name in speed for line in WORKLOADS[name].differences),
    ]
    return "\n".join(f"- {line}" for line in lines)


def accuracy_table(runs: Sequence[Result]) -> str:
    per_round, rows = WORKLOADS["words"].frames_per_unit, []
    for (who, lr), own in _grouped(runs, "who", "lr").items():
        label, good = [who, f"{lr:g}"], [run for run in own if "problem" not in run]
        rows += [[*label, problem] for problem in dict.fromkeys(run["problem"] for run in own if "problem" in run)]
        if good:
            rows.append(
                [
                    *label,
                    f"{sum(bool(run['frames']) for run in good)} of {len(own)}",
                    spread([frames / per_round for frames in _to_goal(good, "frames")], ",.0f"),
                    spread(_to_goal(good, "training_seconds"), ".1f"),
                    spread(_to_goal(good, "wall_seconds"), ".1f"),
                    f"{min(run['best'] for run in good):.3f}",
                ]
            )
    method = (
        f"Median and range over seeds, with at most {runs[0]['limit'] // per_round:,} rounds each. Training time "
        "leaves out evaluation; marl's is its rounds over its steady rate in that run. Wall time runs from the start "
        "of the process, so it holds imports, compiling and evaluation."
    )
    header = ["Run", "Learning rate", "Seeds that reached it", "Rounds", "Training (s)", "Wall (s)", "Lowest best"]
    return f"{method}\n\n{table(header, rows)}"


def sooner(runs: Sequence[Result]) -> str:
    ours, cold, theirs = ([run for run in runs if run["who"] == who] for who in (OURS, COLD, "EGG"))
    if any("problem" in run for run in runs):
        return f"Target of {SOONER} times sooner than EGG: not measured."
    lines = []
    cases = [(ours, "training_seconds", "Training time"), (ours, "wall_seconds", "Wall time")]
    for side, key, words in cases + [(cold, "wall_seconds", "Wall time with empty caches")] * bool(cold):
        own, peer = median(_to_goal(side, key)), median(_to_goal(theirs, key))
        if math.isinf(own) or math.isinf(peer):
            who, outcome = (OURS, "missed") if math.isinf(own) else ("EGG", "not measured")
            lines.append(f"- {words}: the median seed of {who} never got there; target {SOONER}, {outcome}.")
        else:
            outcome = verdict(peer / own, SOONER)
            lines.append(f"- {words}: {peer / own:.2f} times sooner than EGG; target {SOONER}, {outcome}.")
    return "\n".join(lines)


def scaling_table(scaling: Mapping[str, Sequence[Result]]) -> str:
    rows = []
    for name, (small, large) in scaling.items():
        if problem := small.get("problem") or large.get("problem"):
            rows.append([name, problem])
            continue
        # Jobs are equally many iterations long, unless length is what grows.
        longer = large["iterations"] / small["iterations"] if name == "frames" else 1
        time = (large["iteration_frames"] / large["rate"]) / (small["iteration_frames"] / small["rate"])
        growth = (longer * large["flops"] / small["flops"], longer * time, large["peak_mb"] / small["peak_mb"])
        rows.append([name, *(f"{x:.2f}" for x in growth), f"{small['peak_mb']:,.0f} to {large['peak_mb']:,.0f}"])
    method = "The large job over the small one, compiled. Peak memory includes the imported libraries."
    return f"{method}\n\n{table(['Ten times the', 'Matrix FLOPs', 'Training time', 'Peak memory', 'MB'], rows)}"


def _grouped(runs: Iterable[Result], *keys: str) -> dict[tuple[Any, ...], list[Result]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[key] for key in keys)].append(run)
    return groups


def _lack(*sides: Sequence[Result]) -> str:
    """`missing`, `failed` or `not run`. The table of runs has the rest of the message."""
    return next((run["problem"].partition(":")[0] for runs in sides for run in runs if "problem" in run), "")


def _to_goal(runs: Sequence[Result], key: str) -> list[float]:
    return [run[key] if run["frames"] else math.inf for run in runs]


def _with_seeds(name: str, seeds: int) -> str:
    return name if seeds == 1 else f"{name}, {seeds} seeds"


def _seconds(runs: Sequence[Result], key: str) -> str:
    values = [run[key] for run in runs if run.get(key) is not None]
    return f"{median(values):.1f}" if values else ""
