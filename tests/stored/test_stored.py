"""What a release stored. Nothing in these folders is ever made anew.

Each run's `next_row.json` is the first row that the release itself wrote on resuming it.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import marl
from tests.support.stored_runs import assert_scores_as_stored

RUNS = ["v1/algo=mappo", "v1/algo=maddpg"]
RECORDING = "v1/algo=mappo/recording"


@pytest.fixture(autouse=True)
def copies():
    shutil.copytree(Path(__file__).with_name("v1"), "v1")


@pytest.mark.parametrize("folder", RUNS)
def test_a_stored_run_scores_what_it_scored(folder):
    assert_scores_as_stored(folder)


@pytest.mark.parametrize("folder", RUNS)
def test_a_stored_run_goes_on_as_it_would_have(folder):
    before = marl.Run(folder).metrics
    run = marl.resume(folder, frames=96)
    assert run.summary["status"] == "finished" and run.metrics[: len(before)] == before
    expected = json.loads(Path(folder, "next_row.json").read_bytes())
    assert {key: run.metrics[len(before)][key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_stored_sweep_is_reported():
    shutil.rmtree(RUNS[1])
    runs = marl.load_results("v1")
    assert dict(zip(runs["algo"], runs["status"], strict=True)) == {"mappo": "finished", "maddpg": "not started"}


def test_a_stored_recording_agrees_with_its_table():
    steps, table = marl.load_recording(RECORDING), pd.read_csv(f"{RECORDING}/steps.csv")
    rewards = table[table.agent == "listener"].reward.tolist()
    assert len(steps) == 8 and steps["next", "listener", "reward"].flatten().tolist() == pytest.approx(rewards)


@pytest.mark.parametrize(
    ("file", "read"),
    [
        (f"{RUNS[0]}/summary.json", lambda: marl.resume(RUNS[0], frames=96)),
        (f"{RUNS[0]}/summary.json", lambda: marl.load(RUNS[0])),
        (f"{RUNS[0]}/checkpoints/best.pt", lambda: marl.load(RUNS[0])),
        (f"{RUNS[0]}/checkpoints/last.pt", lambda: marl.resume(RUNS[0], frames=96)),
        (f"{RECORDING}/recording.json", lambda: marl.load_recording(RECORDING)),
    ],
)
def test_a_newer_format_is_refused(file, read):
    if file.endswith(".pt"):
        torch.save(torch.load(file) | {"format_version": 3}, file)
    else:
        Path(file).write_text(json.dumps(json.loads(Path(file).read_bytes()) | {"format_version": 3}))
    with pytest.raises(marl.UserError, match=r"format version 3.*upgrade"):
        read()
