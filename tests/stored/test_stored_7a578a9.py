"""A project folder as release 7a578a9 stored it: format 1, with more fields. Nothing in it is ever made anew.

Each run's `next_row.json` is the first row that the release itself wrote on resuming it.
"""

from pathlib import Path

import pytest

import marl
from tests.support import stored_runs

STORED = Path(__file__).with_name("v1-7a578a9")
RUNS = sorted(str(path.parent.relative_to(STORED)) for path in STORED.rglob("next_row.json"))


@pytest.fixture(autouse=True)
def project():
    stored_runs.copy_project(STORED)


@pytest.mark.parametrize("folder", RUNS)
def test_a_stored_run_scores_what_it_scored_and_goes_on_as_it_would_have(folder):
    stored_runs.assert_scores_and_goes_on_as_stored(folder)


def test_a_stored_sweep_is_reported():
    runs = marl.load_results("sweep")
    assert dict(zip(runs["seed"], runs["status"], strict=True)) == {0: "finished", 1: "finished"}


def test_a_stored_recording_agrees_with_its_table():
    stored_runs.assert_recording_agrees_with_its_table("groups/recording")


def test_a_stored_export_says_what_its_run_says():
    stored_runs.assert_export_says_what_its_run_says("groups")
