"""The results of the GPU check as Markdown."""

import operator
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from experiments.benchmarks.processes import Result

KERNELS_SHOWN = 12


def report(results: dict[str, Any]) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    lines = [f"# marl on {machine['card']}", f"{versions}, CUDA {machine['cuda']}, {machine['cores']} CPU cores."]
    sections = {"tests": _tests, "learning": _learning, "stack": _stack, "speed": _speed}
    if machine["card"] == "CPU":
        lines.append("This is a rehearsal at small sizes. Its figures and verdicts say nothing of a GPU.")
    for name, section in sections.items():
        if name in results:
            own = results[name]
            crashed = isinstance(own, str)
            lines += [f"## {name.capitalize()}", *([own] if crashed else section(own))]
    return "\n\n".join([*lines, f"The whole check took {results['seconds']:.0f} s."]) + "\n"


def _tests(result: Result) -> Iterator[str]:
    yield f"{result['last_line']} ({result['problem']})" if "problem" in result else result["last_line"]


def _learning(rows: Sequence[Result]) -> Iterator[str]:
    def cells(row: Result) -> list[str]:
        scores = row["success"]
        return [f"{statistics.fmean(scores):.3f}", f"{min(scores):.3f} to {max(scores):.3f}", _not_compiled(row)]

    yield "Success of each seed's best checkpoint on test episodes."
    body = ([row["task"], row["algo"], *([row["problem"]] if "problem" in row else cells(row))] for row in rows)
    yield _table(["task", "algorithm", "mean", "range of the seeds", "not compiled"], body)


def _stack(rows: Sequence[Result]) -> Iterator[str]:
    def training(row: Result) -> float:
        return float(sum(row["seconds"][part] for part in ("env", "policy", "update")))

    def cells(row: Result) -> list[str]:
        parts = (row["wall_seconds"], training(row), *(row["seconds"][x] for x in ("compile", "evaluation", "saving")))
        return [f"{seconds:.1f}" for seconds in parts]

    yield "Seconds of `marl train` on the default game."
    body = ([row["seeds"], *([row["problem"]] if "problem" in row else cells(row))] for row in rows)
    yield _table(["seeds", "whole command", "rollouts and updates", "compiling", "evaluation", "saving"], body)
    one, many = rows
    if "problem" not in one | many:
        ratio = many["wall_seconds"] / one["wall_seconds"]
        yield (
            f"{many['seeds']} seeds take {ratio:.1f} times as long as one. Their rollouts and updates alone take "
            f"{training(many) / training(one):.1f} times as long."
        )


def _speed(rows: Sequence[Result]) -> Iterator[str]:
    peer = {(row["workload"], row["seeds"]): row for row in rows if row["who"] == "JaxMARL" and _timed(row)}

    def cells(row: Result) -> list[str]:
        theirs = peer.get((row["workload"], row["seeds"]))
        return [
            f"{row['rate']:,.0f}",
            f"{min(row['rates']):,.0f} to {max(row['rates']):,.0f}",
            f"{row['rate'] / theirs['rate']:.2f}" if theirs else "",
            f"{row['compile_seconds']:.0f}",
            row.get("precision", ""),
            _not_compiled(row),
        ]

    yield "Frames a second of all seeds, the median of the repeats. Most waits were measured side by side."
    body = (
        [row["workload"], row["seeds"], row["who"], *(cells(row) if _timed(row) else [row["problem"]])] for row in rows
    )
    yield _table(
        ["workload", "seeds", "who", "frames/s", "range", "x JaxMARL", "wait, s", "precision", "not compiled"], body
    )
    compared = {(row["workload"], row["seeds"]) for row in rows if row["who"] == "JaxMARL"}
    ours = [row for row in rows if row["who"] == "default" and (row["workload"], row["seeds"]) in compared]
    yield "The default settings against the targets, which are for an H100."
    body = (line for row in ours for line in _judged(row, peer.get((row["workload"], row["seeds"]))))
    yield _table(["workload", "seeds", "figure", "x JaxMARL", "target", "verdict"], body)
    for row in rows:
        if "profile" in row and _timed(row):
            yield f"### Profile of one iteration: {row['workload']}, {row['who']}"
            yield from _profile(row["profile"], row["update_share"])


def _judged(ours: Result, theirs: Result | None) -> Iterator[list[object]]:
    for figure, key, meets in (("rate", "rate", operator.ge), ("wait", "compile_seconds", operator.le)):
        if (target := ours["targets"][figure]) is None:
            continue
        outcome = ["", target, "not measured"]
        if theirs and _timed(ours):
            ratio = ours[key] / theirs[key]
            outcome = [f"{ratio:.2f}", target, "met" if meets(ratio, target) else "missed"]
        yield [ours["workload"], ours["seeds"], figure, *outcome]


def _profile(profile: Result, update_share: float) -> Iterator[str]:
    if "problem" in profile:
        yield profile["problem"]
        return
    kernels = profile["kernels"]
    launches, microseconds = (sum(kernel[i] for kernel in kernels) for i in (1, 2))
    yield f"{launches:,.0f} kernels in {microseconds / 1e3:.2f} ms. The update has {update_share:.0%} of the time."
    body = ([f"`{name[:90]}`", f"{count:.0f}", f"{own:.0f}"] for name, count, own in kernels[:KERNELS_SHOWN])
    yield _table(["kernel", "launches", "microseconds"], body)


def _timed(row: Result) -> bool:
    return "problem" not in row


def _not_compiled(row: Result) -> str:
    return ", ".join(f"{part} ({how})" for how in ("eager", "plain") for part in row.get(f"{how}_parts", ()))


def _table(header: Sequence[str], body: Iterable[Sequence[object]]) -> str:
    rows = [header, ["---"] * len(header), *body]
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in rows)
