"""A project folder of format 2. Nothing in it is ever made anew.

Each run's `next_row.json` is the first row that the commit which stored it wrote on resuming it.
"""

import json
from pathlib import Path

import pytest

import marl
from tests.support import stored_runs

STORED = Path(__file__).with_name("v2")
RUNS = ["messages", "partner", "qmix", "ic3net", "own_code", "table", "cartpole", "stack/seed_0", "stack/seed_1"]


@pytest.fixture(autouse=True)
def project():
    stored_runs.copy_project(STORED)


@pytest.mark.parametrize("folder", RUNS)
def test_a_stored_run_scores_what_it_scored_and_goes_on_as_it_would_have(folder):
    if folder == "cartpole":
        pytest.importorskip("gymnasium")
    assert json.loads(Path(folder, "summary.json").read_bytes())["format_version"] == 2
    stored_runs.assert_scores_and_goes_on_as_stored(folder)


def test_a_stored_sweep_is_reported():
    runs = marl.load_results("sweep")
    assert dict(zip(runs["seed"], runs["status"], strict=True)) == {0: "finished", 1: "finished"}
    stored_runs.assert_scores_as_stored("sweep/seed=1")


def test_a_stored_recording_agrees_with_its_table():
    stored_runs.assert_recording_agrees_with_its_table("recording")


def test_a_stored_export_says_what_its_run_says():
    assert json.loads(Path("export/speaker.json").read_bytes())["format_version"] == 2
    stored_runs.assert_export_says_what_its_run_says("messages")
