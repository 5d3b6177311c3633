"""Runs of format 1 with recurrent and Transformer speakers and listeners, a population and the communication losses.

They are never made anew. `next_row.json` is the first row that the release which stored them wrote on resuming.
"""

import json
import shutil
from pathlib import Path

import pytest

import marl
from tests.support.stored_runs import assert_scores_as_stored


@pytest.mark.parametrize("name", ["recurrent", "transformer"])
def test_a_stored_run_scores_what_it_scored_and_goes_on_as_it_would_have(name):
    shutil.copytree(Path(__file__).with_name("v1-messages") / name, name)
    assert_scores_as_stored(name)
    expected, row = json.loads(Path(name, "next_row.json").read_bytes()), marl.resume(name, frames=16).metrics[2]
    del expected["update/grad_norm_actor"]  # That release's gradient of a message's entropy lacked a term.
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
