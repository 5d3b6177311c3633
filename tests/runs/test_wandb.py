"""The real client: offline, and against a mock server on loopback."""

import json
import os
import random
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
import wandb
import yaml
from click.testing import CliRunner
from PIL import Image
from wandb.cli.cli import cli as wandb_command
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.wandb_agent import Agent

import marl
from marl.runs.folder import RunFolder
from marl.runs.records import Records
from marl.runs.wandb_client import logged_in, within
from marl.runs.wandb_config import WITHHELD, shareable
from marl.runs.wandb_logger import group_of
from marl.runtime import stopping
from tests.support.stored_runs import store_as_version_1
from tests.support.wandb_server import WandbServer

WANDB = {"logger": "wandb"}
EVERYTHING = WANDB | {"logger.examples": True, "logger.artifact": True, "logger.video_episodes": 1}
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


def written(run, kind):
    logs = sorted(run.dir.glob("wandb/offline-run-*/*.wandb"))
    return [getattr(record, kind) for log in logs for record in records(log) if record.HasField(kind)]


def decoded(items):
    return {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def metrics_in(history):
    """Without wandb's own entries, and without the row of the final evaluation."""
    return [{k: x for k, x in row.items() if not k.startswith("_")} for row in history if "test/return" not in row]


def mirrored(run):
    return metrics_in(decoded(history.item) for history in written(run, "history"))


def summary_of(run):
    return {key: x for summary in written(run, "summary") for key, x in decoded(summary.update).items()}


def config_on(server, run):
    return {key: x["value"] for key, x in json.loads(server.runs[run.summary["wandb_id"]]["config"]).items()}


def table(run, name):
    (path,) = run.dir.glob(f"wandb/offline-*/files/media/table/examples/{name}_*.json")
    stored = json.loads(path.read_text())
    return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


def at_frames(monkeypatch, frames, event):
    """Make something happen once, just after the training row of these frames is logged."""
    log, events = Records.log, [event]

    def logging(self, now, metrics):
        log(self, now, metrics)
        if now == frames and events:
            events.pop()()

    monkeypatch.setattr(Records, "log", logging)


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def own_wandb(tmp_path, monkeypatch):
    """wandb reads the environment once, so each test starts it afresh, with no login and no real server."""
    wandb.teardown()
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    yield
    wandb.teardown()


@pytest.fixture
def server(own_wandb, monkeypatch):
    server = WandbServer()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    monkeypatch.delenv("WANDB_MODE")
    yield server
    server.fault = 400 if server.fault else None
    wandb.teardown()
    server.stop()


def test_each_seed_has_a_run_in_one_group_with_its_config_metrics_and_summary(brief):
    runs = brief(seeds=[0, 1], **WANDB)
    heads = [written(run, "run")[0] for run in runs]
    assert [head.run_id for head in heads] == [run.summary["wandb_id"] for run in runs]
    assert heads[0].run_id != heads[1].run_id
    assert heads[0].run_group == heads[1].run_group and heads[0].run_group.startswith("referential-mappo-")
    for run, head in zip(runs, heads, strict=True):
        assert {key: x for key, x in decoded(head.config.update).items() if key != "_wandb"} == (
            run.config | {"run_dir": WITHHELD}
        )
        assert head.display_name == f"{head.run_group}-seed{run.config['seed']}"
        assert mirrored(run) == run.metrics
        assert ("*", "frames") in [(metric.glob_name, metric.step_metric) for metric in written(run, "metric")]
        summary = summary_of(run)
        assert summary["test/success"] == run.summary["eval"]["success"]
        assert summary["precision"] == run.summary["precision"]
        assert summary["seconds/update"] == run.summary["seconds"]["update"]
        assert not written(run, "stats")


def test_a_group_is_a_config_without_its_seed_and_place():
    config = {"task": {"_target_": "a.Doors", "n": 4}, "algo": {"_target_": "b.PPO"}, "seed": 0, "run_dir": "x"}
    assert group_of(config) == group_of(config | {"seed": 1, "run_dir": "y", "device": "cuda"})
    assert group_of(config) != group_of(config | {"task": {"_target_": "a.Doors", "n": 5}})


def test_on_request_a_finished_run_has_tables_a_video_and_its_best_checkpoint(brief):
    run = brief(**EVERYTHING | {"logger.video_episodes": 2, "task.n_attributes": 1, "task.n_candidates": 2})
    policy, lexicon, rounds = marl.load(run), table(run, "lexicon"), table(run, "rounds")
    assert sum(entry["count"] for entry in lexicon) == len(rounds) == 8
    step = marl.make_env("referential", n_attributes=1, n_candidates=2).reset()
    for entry in lexicon:
        step["speaker", "observation"] = torch.eye(4)[int(entry["meaning.attribute_0"])][None, None]
        assert entry["message"].split() == [str(x) for x in policy(step)["speaker", "action"].flatten().tolist()]
    messages = {entry["meaning.attribute_0"]: entry["message"] for entry in lexicon}
    assert all(row["steps"].startswith(f"speaker says {messages[row['meaning.attribute_0']]}; ") for row in rounds)
    assert sum(row["success"] for row in rounds) / 8 == run.summary["eval"]["success"]
    (video,) = run.dir.glob("wandb/offline-*/files/media/videos/examples/*.gif")
    assert Image.open(video).n_frames == 2 * 3
    (model,) = (artifact for artifact in written(run, "artifact") if artifact.type == "model")
    for entry in model.manifest.contents:
        Path("copy", entry.path).parent.mkdir(parents=True, exist_ok=True)
        Path("copy", entry.path).write_bytes(Path(entry.local_path).read_bytes())
    assert marl.evaluate(marl.load("copy")) == run.summary["eval"]


SCRIPT = """
import marl
from marl.games.referential import Referential


class Wards(Referential):
    ward: str = "zq_ward"
    doses: dict | None = None


class Fails(marl.Callback):
    def on_update(self, training, metrics):
        print("zq_printed")
        raise marl.UserError("zq_error")


keys = {"logger": "wandb", "frames": 32, "num_envs": 4, "eval.episodes": 8, "device": "cpu", "compile": False}
table = {"path": "zq_folder/zq_table.csv", "id_column": "zq_patient", "n_candidates": 2}
first = marl.train(Wards(**table, doses={"zq_id_3": 2}), run_dir="zq_runs/zq_first", **keys)
marl.train(Referential(path="zq_folder/zq_images", n_candidates=2, image_size=4), run_dir="zq_runs/zq_second", **keys)
try:
    marl.train(Wards(**table), init_from=first.dir, callbacks=[Fails()], run_dir="zq_runs/zq_third", **keys)
except marl.UserError as error:
    assert str(error) == "zq_error"
"""


@pytest.mark.slow
def test_by_default_wandb_gets_nothing_of_the_users_files_code_or_machine(server, tmp_path, monkeypatch):
    """Everything of the user's has `zq_` in it. wandb's own log is what `wandb sync` would send."""
    for i in range(24):
        (folder := Path(f"zq_folder/zq_images/zq_class_{i % 2}")).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (10 * i, 0, 0)).save(folder / f"zq_picture_{i}.png")
    rows = [f"zq_id_{i},zq_colour_{i % 6},zq_shape_{i // 6}" for i in range(36)]
    Path("zq_folder/zq_table.csv").write_text("\n".join(["zq_patient,zq_colour,zq_shape", *rows]))
    Path("zq_script.py").write_text(SCRIPT)
    git = ["git", "-c", "user.name=zq_user", "-c", "user.email=zq_user@localhost"]
    for words in ("init -q", "remote add origin zq_remote", "add zq_script.py", "commit -qm zq_message"):
        subprocess.run([*git, *words.split()], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")  # As an account's setting would.
    monkeypatch.setenv("WANDB_HOST", "zq_host")
    monkeypatch.setenv("PYTHONPATH", str(Path(marl.__file__).parents[1]))
    subprocess.run([sys.executable, "zq_script.py", "zq_argument"], check=True, capture_output=True)

    runs = [marl.Run(folder) for folder in sorted(Path("zq_runs").iterdir())]
    assert [metrics_in(server.history[run.summary["wandb_id"]]) for run in runs] == [run.metrics for run in runs]
    assert [server.summaries[run.summary["wandb_id"]]["status"] for run in runs] == ["finished", "finished", "failed"]
    assert config_on(server, runs[0])["task"]["n_candidates"] == 2
    logged = [record for log in Path("zq_runs").glob("*/wandb/run-*/*.wandb") for record in records(log)]
    sent = b" ".join([*(body for _, body in server.received), *(x.SerializeToString() for x in logged)])
    for private in ("zq_", str(tmp_path), sys.prefix, commit, f'"{socket.gethostname()}"'):
        assert private.encode() not in sent, re.findall(rb".{0,60}%b.{0,60}" % re.escape(private).encode(), sent)
    assert {path for path, _ in server.received if "/upload/" in path} <= {
        "/upload/config.yaml",
        "/upload/wandb-summary.json",
    }
    kinds = {record.WhichOneof("record_type") for record in logged}
    assert "history" in kinds and not kinds & {"artifact", "files", "output", "output_raw", "stats"}


@pytest.mark.parametrize(
    ("key", "tables", "videos", "artifacts", "run_dir"),
    [
        ({"logger.examples": True}, 2, 0, 0, WITHHELD),
        ({"logger.video_episodes": 1}, 0, 1, 0, WITHHELD),
        ({"logger.artifact": True}, 0, 0, 1, WITHHELD),
        ({"logger.full_config": True, "logger.tensorboard": True}, 0, 0, 0, "run_0"),
    ],
)
@pytest.mark.slow
def test_each_key_asks_for_one_thing(brief, key, tables, videos, artifacts, run_dir):
    run = brief(**WANDB | key)
    media = [path.suffix for path in run.dir.glob("wandb/offline-*/files/media/**/*.*")]
    assert (media.count(".json"), media.count(".gif")) == (tables, videos)
    assert [artifact.type for artifact in written(run, "artifact")].count("model") == artifacts
    assert decoded(written(run, "run")[0].config.update)["run_dir"] == run_dir


def test_a_config_keeps_the_names_of_published_things_and_withholds_other_text_and_data():
    def shared(**task):
        return shareable({"task": {"_target_": "my.Game", **task}})["task"]

    kept = {"env": "classic/chess-v6", "encoder": "timm/resnet18", "split_by": "random", "options": {"N": 3}}
    assert shared(**kept) == {"_target_": "my.Game", **kept}
    hidden = {"encoder": "/models/mine", "scenario": "mine.py", "instances": [[1.0]], "rows": [0] * 17, "by_id": {7: 1}}
    assert shared(**hidden) == {"_target_": "my.Game", **dict.fromkeys(hidden, WITHHELD)}
    assert shared(options={"map": "clinic"})["options"] == {"map": WITHHELD}


def test_a_stored_run_uploads_nothing_more_when_it_is_resumed(brief):
    folder = RunFolder(brief())
    stored = {"project": "marl", "entity": None, "mode": "auto", "timeout": 60.0, "video_episodes": 4}
    store_as_version_1(folder, folder.config | {"logger": {"_target_": "marl.runs.loggers.Wandb", **stored}})
    run = marl.resume(folder, frames=96)
    assert mirrored(run) == run.metrics and not written(run, "artifact") and not written(run, "files")


def test_name_group_and_tags_come_from_the_keys_or_else_from_wandbs_variables(brief, monkeypatch):
    for name in ("NAME", "RUN_GROUP", "TAGS"):
        monkeypatch.setenv(f"WANDB_{name}", "outer")
    keys = {"logger.name": 7, "logger.group": "pilot", "logger.tags": ["a", 2024]}
    heads = [written(brief("matrix", **WANDB | given), "run")[0] for given in (keys, {})]
    assert [(head.display_name, head.run_group, list(head.tags)) for head in heads] == [
        ("7", "pilot", ["a", "2024"]),
        ("outer", "outer", ["outer"]),
    ]


@pytest.mark.parametrize(("mode", "folder"), [("offline", "."), ("disabled", "."), ("offline", "job")])
def test_wandbs_own_commands_keep_a_run_from_the_server(brief, server, monkeypatch, mode, folder):
    assert CliRunner().invoke(wandb_command, [mode]).exit_code == 0
    wandb.teardown()
    monkeypatch.setattr("marl.runs.wandb_client.FIRST_FOLDER", Path.cwd())
    Path(folder).mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    assert brief("matrix", **WANDB).summary["wandb_mode"] == mode and not server.received


def test_logging_changes_no_result(brief):
    before = random.getstate(), torch.get_rng_state().tolist()
    plain, logged = brief(), brief(**EVERYTHING)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    for name in ("metrics.jsonl", "checkpoints/best.pt"):
        assert (plain.dir / name).read_bytes() == (logged.dir / name).read_bytes()


@pytest.mark.slow
def test_the_jobs_of_a_sweep_have_their_own_runs_though_the_second_raises_while_it_trains(cli, monkeypatch):
    log = Records.log

    def logging(self, frames, metrics):
        log(self, frames, metrics)
        if self.folders[0].config["seed"] == 1:
            raise marl.UserError("broken")

    monkeypatch.setattr(Records, "log", logging)
    small = "frames=16 num_envs=8 eval.episodes=4 logger.video_episodes=0"
    assert cli(f"train -m logger=wandb seed=0,1,2 {small} run_dir=sweep")[0] == 1
    runs = sorted((marl.Run(path.parent) for path in Path("sweep").glob("*/wandb")), key=lambda run: run.config["seed"])
    assert [mirrored(run) for run in runs] == [run.metrics for run in runs]
    assert len({written(run, "run")[0].run_id for run in runs}) == 3
    assert [written(run, "exit")[0].exit_code for run in runs] == [0, 1, 0]


def test_offline_a_resumed_run_keeps_its_id_and_has_each_row_once(brief, monkeypatch):
    at_frames(monkeypatch, 96, interrupt)
    with pytest.raises(KeyboardInterrupt):
        brief(frames=128, run_dir="run", **WANDB, **{"checkpoint.every": 64})
    first = marl.Run("run").summary["wandb_id"]
    run = marl.resume("run")
    assert [head.run_id for head in written(run, "run")] == [first]
    assert mirrored(run) == run.metrics and [row["frames"] for row in run.metrics] == [32, 64, 96, 128, 128]


@pytest.mark.slow
def test_online_a_resumed_run_sends_just_the_rows_that_the_server_lacks(brief, server, monkeypatch):
    at_frames(monkeypatch, 96, interrupt)
    with pytest.raises(KeyboardInterrupt):
        brief(frames=128, run_dir="run", **WANDB, **{"checkpoint.every": 64, "eval.every": 32})
    rows = server.history[marl.Run("run").summary["wandb_id"]]
    assert [row["frames"] for row in rows] == [32, 32, 64, 64, 96]
    run = marl.resume("run")
    assert metrics_in(rows) == run.metrics and run.summary["wandb_mode"] == "online"
    del rows[1:]
    assert marl.resume("run", frames=160).metrics == metrics_in(rows)


@pytest.mark.parametrize("status", [410, pytest.param(409, marks=pytest.mark.slow)])
def test_a_run_that_was_deleted_there_gets_a_new_id_and_all_rows(brief, server, capsys, status):
    old = brief(run_dir="run", **WANDB, **{"logger.timeout": 60 if status == 410 else 5}).summary["wandb_id"]
    server.deleted[old] = status
    run = marl.resume("run", frames=96)
    assert run.summary["wandb_mode"] == "online" and f"{old} was deleted" in capsys.readouterr().err
    assert run.summary["wandb_id"] != old and metrics_in(server.history[run.summary["wandb_id"]]) == run.metrics


def test_a_requeue_does_not_wait_for_wandb(brief, monkeypatch):
    events = []
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setattr("wandb.Run.finish", lambda *_, **__: events.append("finish"))
    at_frames(monkeypatch, 32, lambda: signal.raise_signal(signal.SIGUSR2))
    before = signal.signal(signal.SIGUSR2, lambda *_: events.append("requeue"))
    try:
        with pytest.raises(SystemExit):
            brief(run_dir="run", **WANDB)
        with pytest.raises(SystemExit), stopping.deferred(), pytest.raises(TimeoutError, match="requeued"):
            within(30, lambda: (os.kill(os.getpid(), signal.SIGUSR2), threading.Event().wait(30)))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert events == ["requeue"] * 2 and marl.Run("run").summary["frames"] == 32


@pytest.fixture
def agent(monkeypatch):
    """Let wandb's own agent set the variables and write the file of a trial. Returns the arguments that it gives."""
    for name, value in {"SWEEP_ID": "search", "PROJECT": "lewis", "ENTITY": "team"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("RUN_ID", "SWEEP_PARAM_PATH", "DIR"):  # So that they are put back.
        monkeypatch.setenv(f"WANDB_{name}", "")
        monkeypatch.delenv(f"WANDB_{name}")
    monkeypatch.setattr("wandb.wandb_agent.AgentProcess", lambda **options: types.SimpleNamespace(**options))
    agent = Agent(None, None)
    agent._sweep_command = ["train", "${args}"]
    values = {"algo": {"value": "ippo"}, "algo.lr": {"value": 1e-5}}
    agent._command_run({"run_id": "trial", "program": "", "args": values})
    monkeypatch.setattr("marl.runs.wandb_sweep._claimed", set())
    return agent._run_processes["trial"].command


@pytest.mark.slow
def test_under_an_agent_each_seed_has_its_rows_and_the_trial_has_their_mean(cli, server, agent, monkeypatch):
    small = "frames=16 num_envs=8 eval.episodes=64 run_dir=run"
    assert cli([*agent, *small.split(), "--seeds=[0, 1]"])[0] == 0
    first, second = runs = [marl.Run(f"run/seed_{n}") for n in (0, 1)]
    assert first.summary["wandb_id"] == "trial" and first.config["algo"]["lr"] == 1e-5
    assert [metrics_in(server.history[run.summary["wandb_id"]]) for run in runs] == [run.metrics for run in runs]
    returns = [run.summary["validation"]["return"] for run in runs]
    assert len(set(returns)) == 2 and server.summaries["trial"]["objective"] == pytest.approx(sum(returns) / 2)
    assert server.summaries["trial"]["status"] == "finished"
    assert {name: own.get("sweep") for name, own in server.runs.items()} == {
        "trial": "search",
        second.summary["wandb_id"]: None,
    }
    trial, other = (config_on(server, run) for run in runs)
    assert (trial["algo"], trial["algo.lr"], trial["algo.clip"]) == ("ippo", 1e-5, first.config["algo"]["clip"])
    assert other["algo"] == second.config["algo"]
    wandb.teardown()
    for name in ("SWEEP_ID", "RUN_ID", "PROJECT", "ENTITY", "SWEEP_PARAM_PATH"):
        monkeypatch.delenv(f"WANDB_{name}")
    server.runs.clear()
    marl.resume(second, frames=32)
    assert [own["project"] for own in server.runs.values()] == ["lewis"]


@pytest.mark.slow
def test_under_an_agent_a_second_training_gets_its_own_id_and_what_cannot_report_is_named(brief, cli, agent, capsys):
    runs = [brief(**WANDB) for _ in range(2)]
    assert [written(run, "run")[0].run_id == "trial" for run in runs] == [True, False]
    assert [written(run, "run")[0].run_id for run in runs] == [run.summary["wandb_id"] for run in runs]
    assert "wandb was not online" in capsys.readouterr().err
    assert "leave out -m" in cli("train -m seed=0,1")[2]


def test_under_an_agent_the_local_logger_draws_a_warning(brief, agent, capsys):
    brief()
    assert "without logger=wandb" in capsys.readouterr().err


def test_an_agents_arguments_become_overrides(cli):
    values = {"algo": "maddpg", "algo.critic_lr": None, "model": {"hidden": [8, 8], "normalise": True}}
    values |= {"population.reset": ["listener"], "population.reset_every": 1e6}
    flags = create_sweep_command_args({"args": {key: {"value": x} for key, x in values.items()}})["args"]
    config = yaml.safe_load(cli(["train", "--cfg=job", *flags])[1])
    assert config["algo"]["_target_"].endswith("MADDPG") and config["algo"]["critic_lr"] is None
    assert (config["model"]["hidden"], config["model"]["normalise"]) == ([8, 8], True)
    assert (config["population"]["reset"], config["population"]["reset_every"]) == (["listener"], 10**6)
    assert "Did you mean 'algo.lr'" in cli("train --algo.rl=1")[2]


@pytest.mark.parametrize("mode", ["auto", "online"])
def test_without_a_login_a_run_goes_offline_and_says_so(mode, brief, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_MODE")
    assert brief(**WANDB, **{"logger.mode": mode}).summary["wandb_mode"] == "offline"
    assert "wandb: offline (not logged in)" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["closed", "hang", 401])
def test_with_no_server_a_run_goes_offline_and_says_so(fault, brief, server, capsys):
    server.fault = fault
    if fault == "closed":
        server.stop()
    run = brief(**WANDB, **{"logger.timeout": 1})
    assert "wandb: offline (could not go online" in capsys.readouterr().err
    assert run.summary["status"] == "finished" and mirrored(run) == run.metrics


@pytest.mark.slow
def test_an_outage_during_a_run_is_reported_and_not_waited_out(brief, server, monkeypatch, capsys):
    def outage():
        server.fault = 503
        monkeypatch.setattr("marl.runs.wandb_logger.GRACE", 1)

    at_frames(monkeypatch, 32, outage)
    run = brief(**WANDB, **{"logger.timeout": 3})
    assert run.summary["status"] == "finished" and run.summary["wandb_mode"] == "online"
    assert "Send the rest with `wandb sync run_0/wandb/run-" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("call", ["wandb.init", "wandb.Run.log", "wandb.Run.finish", "marl.games.pictures.referential"])
def test_an_error_in_logging_is_reported_and_the_folder_is_whole(call, brief, monkeypatch, capsys):
    def fail(*arguments, **options):
        raise RuntimeError("out of order")

    monkeypatch.setattr(call, fail)
    run = brief(logger="wandb", **{"logger.video_episodes": 1})
    assert capsys.readouterr().err.count("out of order") == 1
    assert run.summary["status"] == "finished" and [row["frames"] for row in run.metrics] == [32, 64, 64]


def test_a_login_to_a_server_of_ones_own_is_found(tmp_path, monkeypatch):
    """`wandb login --host` writes these two files."""
    (tmp_path / "WANDB_CONFIG_DIR").mkdir()
    (tmp_path / "WANDB_CONFIG_DIR/settings").write_text("[default]\nbase_url = http://127.0.0.1:1\n")
    monkeypatch.delenv("WANDB_BASE_URL")
    assert not logged_in()
    (tmp_path / "NETRC").write_text(f"machine 127.0.0.1:1\n  login user\n  password {'a' * 40}\n")
    assert logged_in()


@pytest.mark.slow
def test_without_a_login_the_dashboard_is_offered_as_json_and_its_panels_show_logged_names(brief, cli, monkeypatch):
    assert "wandb is offline" in cli("dashboard")[2]
    monkeypatch.delenv("WANDB_MODE")
    code, _, err = cli("dashboard")
    assert code == 1 and "wandb login" in err and "--out" in err
    assert cli("dashboard --out workspace.json")[0] == 0
    section = json.loads(Path("workspace.json").read_text())["section"]
    assert section["runSets"][0]["grouping"] == [{"section": "run", "name": "group"}]
    run = brief(**EVERYTHING)
    names = {key for history in written(run, "history") for key in decoded(history.item)}
    panels = [panel["config"] for own in section["panelBankConfig"]["sections"] for panel in own["panels"]]
    for panel in panels:
        wanted = [*panel.get("metrics", ()), *panel.get("mediaKeys", ())]
        assert all(any(name.startswith(own) for name in names) for own in wanted)
    assert {panel["xAxis"] for panel in panels if "xAxis" in panel} == {"frames"}
    patterns = [panel["metricRegex"] for panel in panels if "metricRegex" in panel]
    assert patterns and [own for own in patterns if not any(re.search(own, name) for name in names)] == []
    assert "File exists" in cli("dashboard --out workspace.json")[2]


def test_the_dashboard_is_saved_in_the_project_and_a_refusal_is_explained(cli, server):
    code, out, _ = cli("dashboard --project lewis")
    (view,) = server.views
    assert code == 0 and "/team/lewis?nw=" in out
    assert (view["entityName"], view["projectName"]) == ("team", "lewis") and "validation/return" in view["spec"]
    server.fault = 403
    code, _, err = cli("dashboard")
    assert code == 1 and "did not save" in err
