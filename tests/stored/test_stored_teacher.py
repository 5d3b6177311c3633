"""A run of format 1 that kept no copy of its teacher, whose folder has gone. It is never made anew."""

import json
import shutil
from pathlib import Path

import pytest

import marl
from tests.support.stored_runs import assert_scores_as_stored


def test_a_stored_pupil_scores_what_it_scored_and_goes_on_as_it_would_have():
    shutil.copytree(Path(__file__).with_name("v1-teacher"), "run")
    assert_scores_as_stored("run")
    assert "return/listener" in marl.evaluate(marl.load("run"), episodes=8)
    expected, row = json.loads(Path("run/next_row.json").read_bytes()), marl.resume("run", frames=16).metrics[2]
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert marl.resume("run", frames=24).summary["status"] == "finished"
