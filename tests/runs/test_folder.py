import json

import pytest
import torch

import marl
from marl.runs.folder import RunFolder


def test_a_run_folder_holds_what_the_manual_says(brief):
    run = brief(frames=96, seed=3)
    files = sorted(str(path.relative_to(run.dir)) for path in run.dir.rglob("[!.]*.*"))
    assert files == ["checkpoints/best.pt", "checkpoints/last.pt", "config.yaml", "metrics.jsonl", "summary.json"]
    summary = run.summary
    assert [summary[key] for key in ("format_version", "status", "seed", "frames", "device")] == [
        2,
        "finished",
        3,
        96,
        "cpu",
    ]
    assert summary["frames_per_second"] > 0 and summary["versions"]["torch"] == torch.__version__
    assert run.config["task"]["vocab_size"] == 16 and run.config["algo"]["clip"] == 0.2
    assert [row["frames"] for row in run.metrics] == [32, 64, 96, 96]
    for name in ("best", "last"):
        assert torch.load(run.dir / f"checkpoints/{name}.pt", weights_only=True)["format_version"] == 2


def test_a_new_run_never_overwrites(brief):
    before = brief(run_dir="run").summary
    with pytest.raises(marl.UserError, match="marl resume run"):
        brief(run_dir="run", seed=1)
    assert marl.Run("run").summary == before


def test_a_newer_format_is_refused(brief):
    run = brief()
    torch.save({"format_version": 3}, run.dir / "checkpoints/best.pt")
    (run.dir / "summary.json").write_text(json.dumps({"format_version": 3}))
    for use in (marl.load, marl.resume):
        with pytest.raises(marl.UserError, match="format version 3"):
            use(run)


def test_weights_that_do_not_fit_the_config_are_refused(brief):
    folder = RunFolder(brief())
    folder.write_config(folder.config | {"model": folder.config["model"] | {"hidden": [5]}})
    with pytest.raises(marl.UserError, match="do not fit"):
        marl.load(folder)
