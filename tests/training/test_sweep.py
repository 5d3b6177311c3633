import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

import marl
from marl.config.compose import compose, quoted
from marl.config.schema import RunConfig
from marl.runs.folder import RunFolder
from marl.sweeps import jobs, multirun
from marl.sweeps.job_names import JobNames, Request
from marl.training.loop import Trainer
from tests.support.shortcuts import assert_identical_runs

TINY = "num_envs=4 algo.steps=8 algo.epochs=1 algo.minibatches=1 eval.episodes=8 progress=false"
SWEEP = f"train -m task=matrix {TINY} frames=32"
FRAGILE = """
import os, pathlib, signal, sys
from marl.games.matrix import Matrix

class Fragile(Matrix):
    fault: str = "none"

    def step(self, state, actions, rng):
        self._steps = getattr(self, "_steps", 0) + 1
        if self.fault == "raise":
            return 1 / 0
        if self.fault == "exit":
            sys.exit(3)
        if self.fault == "preempt" and self._steps == 12 and "SUBMITIT_EXECUTOR" in os.environ:
            if not (mark := pathlib.Path("preempted")).exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGUSR2)
        return super().step(state, actions, rng)
"""


@pytest.fixture
def iterations(monkeypatch):
    """The frame count at the start of each iteration in this process, by run folder."""
    seen, iterate = {}, Trainer.iterate

    def counted(self):
        seen.setdefault(self.config.run_dir, []).append(self.frames)
        return iterate(self)

    monkeypatch.setattr(Trainer, "iterate", counted)
    return seen


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def recorded(folder):
    return json.loads(Path(folder, "sweep.json").read_text())


@pytest.mark.slow
def test_a_sweep_killed_half_way_and_run_again_equals_an_unbroken_one_and_trains_nothing_twice(cli, iterations):
    line = f"train -m algo=mappo,ippo task.vocab_size=4,16 seed=0,1,2 {TINY} frames=96 checkpoint.every=32"
    # Three iterations a job, so the 20th is the second of the seventh job.
    killed = """if True:
        import itertools, os, signal, sys
        from marl.cli import main
        from marl.training.loop import Trainer
        count, iterate = itertools.count(1), Trainer.iterate
        Trainer.iterate = lambda self: os.kill(os.getpid(), signal.SIGKILL) if next(count) == 20 else iterate(self)
        main(sys.argv[1:])"""
    assert subprocess.run([sys.executable, "-c", killed, *line.split(), "run_dir=cut"]).returncode == -signal.SIGKILL
    finished = list(Path("cut").glob("algo=mappo*"))
    before = [files(folder) for folder in finished]

    code, out, _ = cli(f"{line} run_dir=cut")
    assert code == 0 and "6 already finished, 6 finished" in out
    assert iterations.pop("cut/algo=ippo,seed=0,task.vocab_size=4") == [32, 64]
    assert list(iterations.values()) == [[0, 32, 64]] * 5
    assert len(finished) == 6 and before == [files(folder) for folder in finished]

    assert cli(f"{line} run_dir=whole")[0] == 0
    names = recorded("cut")["jobs"]
    assert len(names) == 12
    for name in names:
        assert_identical_runs(marl.Run(f"cut/{name}"), marl.Run(f"whole/{name}"))


def name_of(overrides, varied=(), recorded=None):
    return JobNames(varied, recorded or {}, {})([Request(overrides)])[0]


def test_names_are_readable_and_differ_on_any_file_system():
    assert name_of(["x=mappo", "seed=3", "algo.lr=1e-3"], ["x", "algo.lr"]) == "algo.lr=0.001,x=mappo"
    names = [name_of([f"x={x}"], ["x"]) for x in ("True", "null", "1e5", "-2.5")]
    assert names == ["x=true", "x=null", "x=100000", "x=-2.5"]
    texts = ["a", "A", "a.", "a/b", "a_b", "a\\b", "../..", "", " ", "é", "e\u0301", "1", "true", "1_2", "a,algo.lr=1"]
    texts += ["a" * 999, "b" + "a" * 999, "con:*?<>|\0\n"]
    values = [*map(quoted, texts), "1", "true", "[1,2]", "[12]", "{a:1}"]
    names = [name_of([f"x={x}"], ["x", "algo.lr"]) for x in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all(len(name) < 110 and name.isascii() and not {*name} & {*'/\\:*?"<>| \0\n'} for name in names)
    assert not any(name.endswith(".") for name in names)


def test_a_job_keeps_its_name_when_the_sweep_grows_or_shrinks():
    earlier = {"a=1": ["a=1", "b=0", "frames=5"], "a=2": ["a=2", "b=0", "frames=5"]}
    assert name_of(["frames=9", "b=0", "a=2.0"], [], earlier) == "a=2"
    assert name_of(["a=3", "b=0"], [], earlier) == "a=3"
    assert [name_of(["a=1", f"b={b}"], ["b"], earlier) for b in (0, 1)] == ["a=1", "a=1,b=1"]
    assert [name_of(["a=1", "b=0", f"frames={n}"], ["frames"], earlier) for n in (5, 9)] == ["a=1", "a=1,frames=9"]


@pytest.fixture(scope="module")
def complete():
    """Runs a job in the folder `job`, without the time that Hydra takes."""
    base = compose(["task=matrix", *TINY.split(), "frames=32", "run_dir=job"])
    return lambda **changes: jobs.complete(RunConfig.from_dict(base | changes), Path("job"))


def test_a_job_can_get_more_seeds_more_stacked_values_and_more_frames(complete, iterations):
    def trains(seeds, rates, **changes):
        return complete(seeds=seeds, stack={"algo": {"lr": rates}}, **changes)[0]

    assert [trains([0], [0.1]), trains([0, 1], [0.1]), trains([1], [0.1]), trains([1], [0.2])] == [1, 1, 0, 1]
    assert trains([1], [0.2], frames=64)
    assert iterations == {"job": [0], "job/algo.lr=0.1/seed_1": [0], "job/algo.lr=0.2/seed_1": [0, 32]}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"num_envs": 2}, "num_envs=4, but this job has 2"), ({"frames": 1}, "frames=32"), ({"seeds": [0]}, "for seeds")],
)
def test_a_job_refuses_another_runs_folder(complete, change, message):
    complete()
    with pytest.raises(jobs.OtherRun, match=message):
        complete(**change)


def test_a_mended_job_trains_and_neither_a_changed_nor_a_bad_config_then_touches_it(cli):
    assert cli(f"{SWEEP} algo.lrr=1 run_dir=s")[0] == 1
    assert cli(f"{SWEEP} run_dir=s")[0] == 0
    assert "algo.lrr=1" not in recorded("s")["jobs"]["job"] and "overrides" not in marl.Run("s/job").summary
    RunFolder("s/job").update_summary(status="interrupted")
    before = files("s/job"), recorded("s")
    for change, status in (("algo.lr=0.5", "1 refused"), ("algo.lrr=1", "1 failed")):
        code, out, _ = cli(f"{SWEEP} {change} run_dir=s")
        assert code == 1 and status in out and before == (files("s/job"), recorded("s"))


def test_a_job_killed_while_its_folders_were_made_is_completed(complete):
    Path("job/seed_0/checkpoints").mkdir(parents=True)
    for name in ("metrics.jsonl", ".config.yaml.tmp"):
        Path("job/seed_0", name).touch()
    complete(seeds=[0, 1, 2])
    whole = Path("job").rename("whole")
    # The first seed is made, the second has only a folder, the third nothing.
    for seed in (0, 1):
        Path(f"job/seed_{seed}/checkpoints").mkdir(parents=True)
        Path(f"job/seed_{seed}/metrics.jsonl").touch()
    shutil.rmtree("job/seed_0")
    RunFolder("job/seed_0").create(marl.Run(whole / "seed_0").config)
    complete(seeds=[0, 1, 2])
    for seed in range(3):
        assert_identical_runs(marl.Run(f"job/seed_{seed}"), marl.Run(whole / f"seed_{seed}"))


def test_files_of_the_users_in_a_jobs_folder_are_kept(complete):
    Path("job").mkdir()
    Path("job/notes.txt").write_text("mine")
    with pytest.raises(jobs.OtherRun, match="holds notes"):
        complete()
    assert files("job") == {Path("job/notes.txt"): b"mine"}


def test_failed_jobs_are_recorded_and_the_others_go_on(cli):
    Path("fragile.py").write_text(FRAGILE)
    code, out, _ = cli(f"train -m task=fragile.py task.fault=raise,[1],exit,none {TINY} frames=32 run_dir=s")
    assert code == 1 and "3 failed, 1 finished" in out
    summaries = {job[1]: marl.Run(f"s/{name}").summary for name, job in recorded("s")["jobs"].items()}
    assert summaries["task.fault=none"]["status"] == "finished"
    assert summaries["task.fault=raise"]["error"] == "ZeroDivisionError: division by zero"
    assert summaries["task.fault=exit"]["error"] == "SystemExit: 3"
    assert summaries["task.fault=[1]"] == {
        "format_version": 2,
        "status": "failed",
        "error": "task.fault should be a valid string, got [1].",
        "overrides": ["task=fragile.py", "task.fault=[1]", *TINY.replace("false", "False").split(), "frames=32"],
    }


def test_an_experiment_can_be_a_sweep_and_the_command_line_narrows_it(cli):
    Path("conf/experiment").mkdir(parents=True)
    hydra = {"mode": "MULTIRUN", "sweeper": {"params": {"algo": "mappo,ippo", "algo.lr": "1e-3,2e-3,3e-3"}}}
    preset = {"defaults": [{"override /task": "matrix"}], "hydra": hydra, "seeds": [0, 1], "run_dir": "s"}
    Path("conf/experiment/study.yaml").write_text("# @package _global_\n" + yaml.safe_dump(preset))
    assert cli(f"train experiment=study algo.lr=2e-3 {TINY} frames=32")[0] == 0
    config = marl.Run("s/algo=ippo/seed_1").config
    assert (config["algo"]["_target_"][-4:], config["algo"]["lr"], config["seed"]) == ("IPPO", 2e-3, 1)
    assert "is a sweep itself" in cli("train -m experiment=study,bench_wide")[2]
    with pytest.raises(marl.UserError, match="is a sweep"):
        marl.train(experiment="study")


def test_config_files_with_like_names_stay_apart(cli):
    Path("a").mkdir()
    for path, prize in (("a/b.yaml", 1), ("a_b.yaml", 2)):
        Path(path).write_text(f"_target_: marl.games.matrix.Matrix\npayoffs: [{prize}, {prize}]\n")
    assert cli(f"train -m task=a/b.yaml,a_b.yaml {TINY} frames=32 run_dir=s")[0] == 0
    returns = {job[0]: marl.Run(f"s/{name}").summary["eval"]["return"] for name, job in recorded("s")["jobs"].items()}
    assert returns == {"task='a/b.yaml'": 1, "task=a_b.yaml": 2}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train -m seed=range(1000000000)", "up to 10,000 jobs"),
        ("train -m seed=range(0)", "no jobs"),
        ("train -m algo.lr=interval(0,1)", "hydra/sweeper=optuna"),
        ("train -m algo=mappo,mapo", "Did you mean"),
        ("train -m hydra.sweep.subdir=x", "Leave hydra.sweep.subdir"),
        ("train -m hydra/launcher=joblib hydra.launcher.n_jobs=0", "cannot be 0"),
        ("train hydra/launcher=submitit_slurm", "Add -m"),
    ],
)
def test_a_mistake_in_a_sweep_is_refused_before_anything_is_written(cli, line, message):
    code, _, err = cli(line)
    assert code == 1 and message in err and not list(Path().iterdir())


def test_a_job_waits_for_another_process_that_is_training_it(cli, monkeypatch, iterations):
    Path("s/.jobs").mkdir(parents=True)
    with FileLock("s/.jobs/job-job.lock") as other:
        waits = []

        def release_when_waiting(message):
            if "waiting" in message:
                waits.append(dict(iterations))
                other.release()

        monkeypatch.setattr("marl.sweeps.sweep.log", release_when_waiting)
        assert cli(f"{SWEEP} run_dir=s")[0] == 0
    assert waits == [{}] and iterations


def test_optuna_gets_the_seeds_mean_validation_return_and_outlives_a_failed_trial(cli, iterations):
    # With its seed of 0, the sampler asks for the second choice, then twice for the third.
    search = "hydra/sweeper=optuna hydra.sweeper.n_trials=3 hydra.sweeper.n_jobs=1"
    line = f"train -m task=speaker_listener task.max_steps=choice(5,0,2) seeds=[0,1] {search} {TINY} frames=32"
    code, out, _ = cli(f"{line} run_dir=s")
    assert code == 1 and "1 failed" in out and "in s/task.max_steps=2" in out
    assert iterations == {"s/task.max_steps=2": [0]}
    mean = sum(marl.Run(f"s/task.max_steps=2/seed_{n}").summary["validation"]["return"] for n in (0, 1)) / 2
    assert yaml.safe_load(Path("s/optimization_results.yaml").read_text())["best_value"] == pytest.approx(mean)
    assert "hydra/sweeper_preset=optuna" in " ".join(multirun.plan(line.split()[2:], True).arguments)  # It maximises.


def test_joblibs_jobs_divide_the_cores(cli, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    plans = [
        multirun.plan([f"seed=range({n})", "hydra/launcher=joblib", "hydra.launcher.n_jobs=4"], True) for n in (2, 9)
    ]
    assert [plan.cores for plan in plans] == [4, 2]
    assert cli(f"{SWEEP} hydra/launcher=joblib run_dir=s")[0] == 0
    assert "as its share" in marl.Run("s/job").summary["device_reason"]


@pytest.mark.slow
def test_a_preempted_submitit_job_saves_is_requeued_and_ends_as_an_unbroken_one(cli):
    Path("own").mkdir()
    Path("own/fragile.py").write_text(FRAGILE)
    line = f"train task=own/fragile.py task.fault=preempt {TINY} frames=128"
    assert cli(f"{line} -m hydra/launcher=submitit_local run_dir=s")[0] == 0
    log = "".join(path.read_text() for path in Path("s/.submitit").glob("*/*_log.*"))
    # Step 12 is in the second rollout of 8 steps, and no checkpoint was due.
    assert "Requeued job" in log and "resuming at 64 frames" in log
    assert cli(f"{line} run_dir=whole")[0] == 0
    assert_identical_runs(marl.Run("s/job"), marl.Run("whole"))


@pytest.mark.slow
def test_a_sweep_of_stacks_is_reported_whole_and_is_no_stack_itself(cli):
    small = "task=matrix num_envs=4 algo.steps=2 frames=8 eval.episodes=4 progress=false device=cpu run_dir=s"
    assert cli(f"train -m algo.gamma=0.5,0.9 stack.algo.lr=[1e-3,3e-3] seeds=[0,1] {small}")[0] == 0
    assert marl.load_results("s")["status"].tolist() == ["finished"] * 8
    with pytest.raises(marl.UserError, match="holds a sweep"):
        marl.resume("s")
    shutil.rmtree("s/algo.gamma=0.9")
    runs = marl.load_results("s")
    missing = runs[runs["status"] == "not started"]
    assert sorted(zip(missing["algo.lr"], missing["seed"], strict=True)) == [(1e-3, 0), (1e-3, 1), (3e-3, 0), (3e-3, 1)]
