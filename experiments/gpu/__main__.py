"""Checks marl on this machine's GPU within 8 minutes, and writes a report. Linux only.

    python -m experiments.gpu

It runs the CUDA tests, trains the default game and digits, and times the default game and the wide, narrow, hanabi and
words workloads with up to 100 seeds. Run it from the repository's root, on an idle machine. A part that fails does not
stop the others; the exit status is then 1.
"""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from experiments.benchmarks.processes import Peer

from .parts import Parts
from .plan import REHEARSAL, Plan
from .report import report

STAGES = (("tests", "learning"), ("stack",), ("speed",))
"""The parts of a stage run side by side, so only those that are not timed share one."""
PARTS = [part for stage in STAGES for part in stage]
MARGIN = 10
"""Seconds of the limit that are kept for stopping processes and writing the report."""


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m experiments.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/gpu"), help="for report.md and results.json (default: %(default)s)")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--limit", type=float, default=480, help="seconds for everything (default: %(default)s)")
    add("--launches", nargs="*", metavar="OVERRIDE", help="only count a job's launches, which needs no GPU")
    add("--rehearse", action="store_true", help="on the CPU, at small sizes")
    add("--jaxmarl-python", type=Path, default=Path(sys.executable), metavar="PATH", help="(default: this one)")
    add(
        "--jaxmarl-checkout",
        type=Path,
        default=_jaxmarl_checkout(),
        metavar="PATH",
        help="its baselines are not in its package (default: the checkout that it is installed from)",
    )
    return parser.parse_args(arguments)


def _jaxmarl_checkout() -> Path | None:
    spec = find_spec("jaxmarl")
    folder = Path(spec.origin).parents[1] if spec and spec.origin else None
    return folder if folder and (folder / "baselines").is_dir() else None


def attempt(parts: Parts, name: str) -> Any:
    """The part's results, or as text why there are none."""
    print(f"Running: {name}", file=sys.stderr, flush=True)
    try:
        return getattr(parts, name)()
    except Exception as error:
        traceback.print_exc()
        return f"failed: {error!r}"


def failed(result: Any) -> bool:
    if isinstance(result, list):
        return any(map(failed, result))
    return (result if isinstance(result, str) else result.get("problem", "")).startswith("failed")


def main(arguments: Sequence[str] | None = None) -> int:
    options, start = parse(arguments), time.monotonic()
    if options.launches is not None:
        from .launches import count_launches

        print(json.dumps(count_launches(options.launches)))
        return 0
    paths = {"--jaxmarl-python": options.jaxmarl_python, "--jaxmarl-checkout": options.jaxmarl_checkout}
    jaxmarl = Peer("run_jaxmarl.py", {flag: path and path.expanduser().absolute() for flag, path in paths.items()})
    parts = Parts(REHEARSAL if options.rehearse else Plan("cuda"), jaxmarl, start + options.limit - MARGIN)
    results: dict[str, Any] = {"machine": parts.machine()}
    if problem := results["machine"].get("problem"):
        print(f"Looking for a GPU {problem}\nTo try this command without one, add --rehearse.", file=sys.stderr)
        return 1
    options.out.mkdir(parents=True, exist_ok=True)
    for stage in STAGES:
        names = [name for name in stage if name in options.parts]
        with ThreadPoolExecutor() as pool:
            results |= zip(names, pool.map(attempt, [parts] * len(names), names), strict=True)
        results["seconds"] = time.monotonic() - start
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
        (options.out / "report.md").write_text(report(results))
    print(f"{report(results)}\nThis report and the raw results are in {options.out}.")
    return int(any(failed(results[name]) for name in options.parts))


if __name__ == "__main__":
    sys.exit(main())
