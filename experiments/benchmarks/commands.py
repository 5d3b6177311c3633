"""The wall time of each command at its usual size and at ten times that, beside an earlier marl if one is given."""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .markdown import spread, table
from .processes import Result, run_until

ROOT = Path(__file__).parents[2]


def _seeds(count: int) -> str:
    return f"seeds=[{','.join(map(str, range(count)))}]"


def _rates(count: int) -> str:
    return "algo.lr=" + ",".join(f"{1e-3 + i * 1e-5:.5f}" for i in range(count))


_SHORT = "frames=40960"
SETUP = {
    "talkers": f"train task=reconstruction {_seeds(30)} {_SHORT}",
    "movers": f"train task=reference {_seeds(3)} {_SHORT}",
    "wide": f"train task=reference model.hidden=[640,640] {_SHORT}",
}
"""The runs that the other commands read, by their folder."""
COMMANDS: dict[str, tuple[str, ...]] = {
    "start-up: train one iteration": ("train frames=1 eval.episodes=16",),
    "the default command": ("train", "train frames=15000000"),
    "10 and 100 seeds, a short run": tuple(f"train {_seeds(n)} {_SHORT}" for n in (10, 100)),
    "validations of 1,000 and 10,000 episodes": tuple(
        f"train task=tag frames=400000 eval.every=10000 eval.episodes={n}" for n in (1_000, 10_000)
    ),
    "`eval`, 2,000 and 20,000 episodes": tuple(f"eval movers/seed_0 --episodes {n}" for n in (2_000, 20_000)),
    "`crossplay`, 9 and 100 pairs": tuple(
        "crossplay " + " ".join(f"talkers/seed_{i}" for i in range(n)) for n in (3, 10)
    ),
    "`language`, 4,000 and 40,000 episodes": tuple(f"language talkers/seed_0 --episodes {n}" for n in (4_000, 40_000)),
    "`report`, 3 and 30 runs": (
        "report talkers/seed_0 talkers/seed_1 talkers/seed_2 --out OUT",
        "report talkers --out OUT",
    ),
    "`record`, 100 and 1,000 episodes": tuple(f"record movers/seed_0 --episodes {n} --out OUT" for n in (100, 1_000)),
    "`export`, widths 64 and 640": ("export movers/seed_0 --out OUT", "export wide --out OUT"),
    "a sweep of 10 and 100 short jobs": tuple(f"train -m {_rates(n)} frames=8192 eval.episodes=200" for n in (10, 100)),
    "VMAS, 10,000 and 100,000 frames": tuple(
        f"train task=vmas task.scenario=balance frames={n}" for n in (10**4, 10**5)
    ),
    "PettingZoo, 4,000 and 40,000 frames": tuple(
        f"train task=pettingzoo task.env=mpe2.simple_tag_v4 frames={n}" for n in (4_000, 40_000)
    ),
    "Gymnasium, 10,000 and 100,000 frames": tuple(
        f"train task=gymnasium task.env=Acrobot-v1 frames={n}" for n in (10**4, 10**5)
    ),
}


def time_commands(release: Path | None, threads: int, timeout: float, repeats: int) -> list[Result]:
    """Each side has caches of its own, which a first run of each usual command fills. That run is timed as `cold`."""
    sides, rows = {"now": ROOT} | ({"release": release} if release else {}), list[Result]()
    with tempfile.TemporaryDirectory() as folder:

        def run(side: str, line: str, out: str) -> Result:
            (place := Path(folder, side)).mkdir(exist_ok=True)
            words = [out if word == "OUT" else word for word in shlex.split(line)]
            words += [f"run_dir={out}", "device=cpu"] if words[0] == "train" else []
            own = {"PYTHONPATH": str(sides[side]), "XDG_CACHE_HOME": str(place), "OMP_NUM_THREADS": str(threads)}
            start = time.monotonic()
            code, output = run_until([sys.executable, "-m", "marl", *words], start + timeout, place, os.environ | own)
            if code != 0:
                return {"problem": f"failed: {output.strip().splitlines()[-1] if code else 'out of time'}"}
            return {"seconds": time.monotonic() - start}

        for side in sides:
            rows += [
                own | {"name": name} for name, line in SETUP.items() if "problem" in (own := run(side, line, name))
            ]
        for name, lines in COMMANDS.items():
            for size, line in [
                ("cold", lines[0]),
                *[("usual", lines[0])] * repeats,
                *(("large", x) for x in lines[1:]),
            ]:
                for side in sides:
                    rows.append({"name": name, "size": size, "side": side} | run(side, line, f"out_{len(rows)}"))
                    print(*rows[-1].values(), file=sys.stderr, flush=True)
    return rows


def commands_table(rows: Sequence[Result]) -> str:
    def cell(runs: Sequence[Mapping[str, float]]) -> str:
        problems = [str(run["problem"]) for run in runs if "problem" in run]
        return problems[0] if problems else spread([run["seconds"] for run in runs], ".1f") if runs else ""

    sides = list(dict.fromkeys(row["side"] for row in rows if "side" in row))
    sizes = {"cold": "First time", "usual": "Again", "large": "Ten times"}
    body = [
        [name]
        + [
            cell([row for row in rows if (row["name"], row.get("size"), row.get("side")) == (name, size, side)])
            for side in sides
            for size in sizes
        ]
        for name in COMMANDS
    ]
    body += [[f"training `{row['name']}`", row["problem"]] for row in rows if "side" not in row]
    header = [title + f", {side}" * (side != "now") for side in sides for title in sizes.values()]
    return "Seconds from the command to its end.\n\n" + table(["Command", *header], body)
