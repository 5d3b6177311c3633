"""The real client, offline."""

import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

import marl

BLOCK, HEADER = 32768, 7


def records(path):
    """wandb's log is LevelDB's: blocks of 32 KiB, holding pieces that each have a header."""
    data, at, pieces = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if (room := BLOCK - at % BLOCK) < HEADER:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def mirrored(run):
    rows = []
    for log in sorted(run.dir.glob("wandb/offline-run-*/*.wandb")):
        for record in records(log):
            row = {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
            rows += [{key: value for key, value in row.items() if not key.startswith("_")}] if row else []
    return rows


def test_each_seed_has_a_wandb_run_that_mirrors_its_metrics(brief):
    runs = brief(logger="wandb", seeds=[0, 1])
    assert [mirrored(run) for run in runs] == [run.metrics for run in runs]
    assert runs[0].summary["wandb_id"] != runs[1].summary["wandb_id"]


def test_the_jobs_of_a_sweep_have_their_own_runs_though_the_second_fails(cli):
    code, _, err = cli(
        "train -m logger=wandb task.n_candidates=2,99,3 frames=16 num_envs=8 eval.episodes=4 run_dir=sweep"
    )
    runs = [marl.Run(f"sweep/{job}") for job in (0, 2)]
    assert code == 1 and "only 64" in err
    assert [mirrored(run) for run in runs] == [run.metrics for run in runs]
    assert len({run.summary["wandb_id"] for run in runs}) == 2


def test_a_resumed_run_keeps_its_id(brief):
    run = brief(logger="wandb")
    assert run.summary["wandb_id"] == marl.resume(run, frames=96).summary["wandb_id"]


def test_without_a_login_auto_goes_offline_and_says_so_and_online_is_refused(brief, monkeypatch, capsys):
    monkeypatch.setattr("marl.runs.loggers._logged_in", lambda: False)
    monkeypatch.delenv("WANDB_MODE")
    assert brief(logger="wandb").summary["wandb_mode"] == "offline"
    assert "wandb: offline (not logged in)" in capsys.readouterr().err
    with pytest.raises(marl.UserError, match="wandb login"):
        brief(logger="wandb", **{"logger.mode": "online"})


def test_a_login_is_found_in_netrc(monkeypatch, tmp_path):
    from marl.runs.loggers import _logged_in

    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://localhost:1")
    assert not _logged_in()
    (tmp_path / "netrc").write_text(f"machine localhost:1\n  login user\n  password {'a' * 40}\n")
    assert _logged_in()
