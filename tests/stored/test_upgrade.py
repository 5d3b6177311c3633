"""Opening a run of format 1 leaves it as it is. Resuming makes it a folder of format 2, even if that is cut off."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import marl
from marl.runs import folder as folders
from marl.runs.folder import RunFolder
from tests.support.stored_runs import assert_scores_as_stored

STORED = Path(__file__).parent
RUNS = {"v1-teacher": 16, "v1-qmix": 12, "v1-7a578a9/partner": 48}
"""With the frames of one more rollout."""


def copied(name, to="run"):
    """Copy a stored run, and give it a `previous.pt` as a longer run has."""
    shutil.copytree(STORED / name, to)
    shutil.copy(f"{to}/checkpoints/last.pt", f"{to}/checkpoints/previous.pt")
    return RunFolder(to)


def contents(folder):
    return {path: path.read_bytes() for path in folder.dir.rglob("*") if path.is_file()}


def versions(folder):
    found = {path.stem: torch.load(path)["format_version"] for path in folder.dir.glob("checkpoints/*.pt")}
    return found | {"summary": json.loads((folder.dir / "summary.json").read_bytes())["format_version"]}


@pytest.mark.parametrize("name", RUNS)
def test_opening_writes_nothing(name):
    folder = copied(name)
    before = contents(folder)
    assert_scores_as_stored(folder)
    assert len(marl.load_results(folder.dir)) == 1 and folder.load("previous")["format_version"] == 2
    assert contents(folder) == before


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_needs_no_upgrade_and_keeps_its_releases(name, monkeypatch):
    folder = copied(name)
    (release,) = folder.summary["releases"]
    marl.resume(folder, frames=RUNS[name])
    assert set(versions(folder).values()) == {2} and "previous" in versions(folder)
    assert folder.config == yaml.safe_load((folder.dir / "config.yaml").read_bytes())
    for upgrade in ("upgraded_config", "copy_of_teacher"):
        monkeypatch.delattr(folders, upgrade)
    assert_scores_as_stored(folder)
    summary = marl.resume(folder, frames=2 * RUNS[name]).summary
    assert summary["releases"] == [release, marl.__version__] and summary["always_by_score"]


@pytest.mark.parametrize("name", ["v1-teacher", "v1-qmix"])
@pytest.mark.parametrize("written", range(1, 5))
@pytest.mark.sampled("written")
def test_an_upgrade_that_is_cut_off_loses_nothing(name, written, monkeypatch):
    whole, cut, replacing, files = copied(name, "whole"), copied(name), folders.replacing, []
    written += name == "v1-teacher"  # It begins with borrowed.pt.

    def until_killed(path, keep=None):
        if len(files) == written:
            raise SystemExit
        files.append(path)
        return replacing(path, keep)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(folders, "replacing", until_killed)
        marl.resume(cut, frames=RUNS[name])
    assert set(versions(cut).values()) == {1, 2} and cut.config == whole.config
    assert_scores_as_stored(cut)
    assert marl.resume(cut, frames=RUNS[name]).metrics == marl.resume(whole, frames=RUNS[name]).metrics
    assert versions(cut) == versions(whole)


def test_a_damaged_checkpoint_that_resuming_does_not_need_is_replaced():
    folder = copied("v1-teacher")
    for name in ("best", "previous"):
        (folder.dir / f"checkpoints/{name}.pt").write_bytes(b"cut")
    assert marl.resume(folder, frames=16).summary["status"] == "finished"
    assert set(versions(folder).values()) == {2}


def test_a_note_in_the_summary_does_not_pass_a_folder_off_as_upgraded():
    folder = copied("v1-qmix")
    folder.update_summary(status="failed")
    assert versions(folder)["summary"] == 1 and folder.config["algo"]["hypernetworks"] == "shared"


def test_a_config_of_format_2_gets_no_keys(brief):
    folder = RunFolder(brief())
    config = folder.config | {"algo": {"_target_": "mine.Mixing", "mixer_size": 4}}
    folder.write_config(config)
    assert folder.config == config
