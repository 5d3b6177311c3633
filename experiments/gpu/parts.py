"""The parts of the GPU check. Each runs in processes of its own, and returns plain data."""

import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from experiments.benchmarks.processes import Driver, Peer, Result, run_until

from .plan import Plan, Workload, seeds_override

ROOT = Path(__file__).parents[2]
OURS = Peer("steady.py", {"python": Path(sys.executable)})
PROBE = Peer("probe.py", OURS.paths)
CORES = len(os.sched_getaffinity(0))
OUT_OF_TIME = "failed: the time limit was reached"


@dataclass
class Parts:
    plan: Plan
    jaxmarl: Peer
    deadline: float
    """By `time.monotonic`. What is still running then is stopped."""

    def machine(self) -> Result:
        with contextlib.closing(self._driver(OURS)) as driver:
            return self._ask(driver, ask="machine", device=self.plan.device) | {"cores": CORES}

    def tests(self) -> Result:
        workers = ["-n", str(CORES * 3 // 4)] if CORES > 2 and find_spec("xdist") else []
        code, output = self._run(
            [sys.executable, "-m", "pytest", "-q", "--disable-warnings", *workers, *self.plan.tests]
        )
        result = {"last_line": output.strip().rpartition("\n")[2], "output": output}
        return result | (
            {"problem": OUT_OF_TIME if code is None else "failed: see the tests' output"} if code != 0 else {}
        )

    def learning(self) -> list[Result]:
        def learn(task: str, algo: str) -> Result:
            overrides = [f"task={task}", f"algo={algo}", seeds_override(self.plan.learning_seeds)]
            return {"task": task, "algo": algo} | self._train(overrides, threads=1)

        with ThreadPoolExecutor(max(1, CORES // 4)) as pool:
            return list(pool.map(learn, *zip(*self.plan.learners, strict=True)))

    def stack(self) -> list[Result]:
        """The default game as a user starts it, with one seed and with the most."""
        counts = (1, self.plan.stack_seeds)
        return [{"seeds": count} | self._train([seeds_override(count)], threads=None) for count in counts]

    def speed(self) -> list[Result]:
        """Contenders get ready side by side, and are then timed one at a time. Those whose wait counts are alone."""
        plan = self.plan
        alone, rest = [], []
        for workload in plan.workloads:
            contenders = [(workload, who) for who in (*plan.modes, *["JaxMARL"] * bool(workload.jaxmarl_iterations))]
            (alone if workload.wait_target else rest).append(contenders)
        rows = [row for contenders in alone for row in self._time(contenders, side_by_side=False)]
        width = max(1, CORES * 3 // 4 // (len(plan.modes) + 1))
        for start in range(0, len(rest), width):
            rows += self._time(list(itertools.chain(*rest[start : start + width])), side_by_side=True)
        return rows

    def _time(self, contenders: Sequence[tuple[Workload, str]], side_by_side: bool) -> list[Result]:
        rows: list[Result] = [
            {
                "workload": x.name,
                "seeds": x.seeds,
                "who": who,
                "targets": {"rate": x.rate_target, "wait": x.wait_target},
            }
            for x, who in contenders
        ]
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(rows) if side_by_side else 1) as pool:
            caches = [None if side_by_side else stack.enter_context(tempfile.TemporaryDirectory()) for _ in rows]
            peers = [self.jaxmarl if row["who"] == "JaxMARL" else OURS for row in rows]
            drivers = [stack.enter_context(contextlib.closing(x)) for x in map(self._driver, peers, caches)]
            jobs = list(pool.map(self._prepare, drivers, (workload for workload, _ in contenders), rows))
            for _, (driver, row, job) in itertools.product(
                range(self.plan.repeats), zip(drivers, rows, jobs, strict=True)
            ):
                timed = self._ask(driver, **job)
                row["rates"] = [*row.get("rates", []), *([timed["rate"]] if "rate" in timed else [])]
                row |= timed | ({"rate": statistics.median(row["rates"])} if row["rates"] else {})
            for driver, row, job in zip(drivers, rows, jobs, strict=True):
                if driver.peer is OURS and row["seeds"] == 1:
                    row["profile"] = self._ask(driver, **job | {"ask": "kernels"})
        return rows

    def _prepare(self, driver: Driver, workload: Workload, row: Result) -> Result:
        """Builds and warms up a contender, and returns the job that times it."""
        overrides = [*workload.overrides, *self.plan.smaller, f"device={self.plan.device}"]
        if driver.peer is OURS:
            overrides += [seeds_override(row["seeds"]), *self.plan.modes[row["who"]]]
            row |= self._ask(driver, ask="prepare", overrides=overrides)
            return {"ask": "rate", "overrides": overrides, "seconds": self.plan.seconds}
        if driver.problem:
            return {}
        with contextlib.closing(self._driver(PROBE)) as reader:
            settings = self._ask(reader, ask="settings", overrides=overrides)
        driver.problem = settings.get("problem")
        job = {"config": settings.get("config"), "seeds": row["seeds"], "iterations": workload.jaxmarl_iterations}
        row |= self._ask(driver, **job)
        return job

    def _train(self, overrides: Sequence[str], threads: int | None) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "marl", "train", *overrides, *self.plan.smaller]
            start = time.monotonic()
            code, output = self._run([*command, f"device={self.plan.device}", f"run_dir={folder}/run"], threads)
            seconds = time.monotonic() - start
            if code != 0:
                last = output.strip().rpartition("\n")[2]
                return {"problem": OUT_OF_TIME if code is None else f"failed: {last}", "output": output}
            summaries = [json.loads(path.read_text()) for path in sorted(Path(folder).rglob("summary.json"))]
        kept = {key: summaries[0].get(key, {}) for key in ("seconds", "eager_parts", "plain_parts")}
        return kept | {"wall_seconds": seconds, "success": [summary["eval"]["success"] for summary in summaries]}

    def _run(self, command: Sequence[str], threads: int | None = None) -> tuple[int | None, str]:
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        return run_until(command, self.deadline, ROOT, environment)

    def _driver(self, peer: Peer, caches: str | None = None) -> Driver:
        return Driver(peer, CORES, timeout=0, device=self.plan.device, caches=caches)

    def _ask(self, driver: Driver, **job: object) -> Result:
        driver.timeout = self.deadline - time.monotonic()
        if driver.timeout <= 0:
            driver.problem = driver.problem or OUT_OF_TIME
        return driver.ask(**job)
