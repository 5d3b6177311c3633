"""`python -m experiments.gpu`, rehearsed on the CPU."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch

from experiments.benchmarks.processes import run_until
from experiments.gpu.__main__ import main
from experiments.gpu.parts import Parts
from experiments.gpu.report import report

MACHINE = {"card": "Card", "cuda": "13.0", "cores": 4, "versions": {"torch": "2.11"}}


@pytest.mark.slow
def test_a_rehearsal_runs_every_part():
    assert main(["--rehearse", "--out", "out", "--jaxmarl-checkout", "absent"]) == 0
    results, text = json.loads(Path("out/results.json").read_text()), Path("out/report.md").read_text()
    assert "passed" in results["tests"]["last_line"]
    assert [len(row["success"]) for row in results["learning"] + results["stack"]] == [2, 1, 2]
    assert [row["rate"] > 0 for row in results["speed"] if row["who"] != "JaxMARL"] == [True, True]
    assert all(
        words in text for words in ("# marl on CPU", "rehearsal", "aten::baddbmm", "missing: --jaxmarl-checkout")
    )


def test_a_failing_part_is_reported_and_stops_no_other(monkeypatch):
    monkeypatch.setattr(Parts, "machine", lambda self: MACHINE)
    monkeypatch.setattr(Parts, "tests", lambda self: 1 / 0)
    monkeypatch.setattr(Parts, "stack", lambda self: [{"seeds": n, "problem": "failed: a | b"} for n in (1, 100)])
    assert main(["--out", "out", "--parts", "tests", "stack"]) == 1
    text = Path("out/report.md").read_text()
    assert "ZeroDivisionError" in text
    assert r"| 100 | failed: a \| b |" in text


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_measures_nothing(capsys):
    assert main(["--out", "out"]) == 1
    assert "--rehearse" in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_command_is_stopped_at_the_time_limit():
    command = [sys.executable, "-c", "import time; time.sleep(60)"]
    assert run_until(command, time.monotonic() + 0.1, Path(), os.environ) == (None, "")


@pytest.mark.parametrize(("rate", "wait", "verdict"), [(12e6, 6, "met"), (9e6, 9, "missed")])
def test_targets_are_judged_by_the_figures(rate, wait, verdict):
    job = {"workload": "wide", "seeds": 1, "targets": {"rate": 3.5, "wait": 0.7}}
    speed = [
        job | {"who": who, "rate": own, "rates": [own], "compile_seconds": seconds}
        for who, own, seconds in (("default", rate, wait), ("JaxMARL", 3e6, 12))
    ]
    text = report({"machine": MACHINE, "speed": speed, "seconds": 1})
    assert f"| wide | 1 | rate | {rate / 3e6:.2f} | 3.5 | {verdict} |" in text
    assert f"| wide | 1 | wait | {wait / 12:.2f} | 0.7 | {verdict} |" in text
