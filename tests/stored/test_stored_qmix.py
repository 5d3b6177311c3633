"""A run of QMIX from before its config had `hypernetworks`. It is never made anew.

`next_row.json` is the first row that the release which stored it wrote on resuming.
"""

import json
import shutil
from pathlib import Path

import pytest

import marl
from tests.support.stored_runs import assert_scores_as_stored


def test_a_stored_run_keeps_its_one_hypernetwork_and_goes_on_as_it_would_have():
    shutil.copytree(Path(__file__).with_name("v1-qmix"), "run")
    assert_scores_as_stored("run")
    expected, row = json.loads(Path("run/next_row.json").read_bytes()), marl.resume("run", frames=12).metrics[2]
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert "hypernetworks: shared" in Path("run/config.yaml").read_text()
