"""A sweep's job is known by its resolved config, whichever overrides spell it."""

import json
import shutil
from pathlib import Path

import pytest

import marl
from marl.config.hydra_app import Loader

TINY = "num_envs=4 algo.steps=2 algo.epochs=1 algo.minibatches=1 eval.episodes=4 progress=false run_dir=s"
SWEEP = f"train -m task=matrix frames=8 {TINY}"
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def sweep(cli):
    """Run a sweep, and return its count of jobs by outcome."""
    return lambda line: next(x for x in cli(line)[1].splitlines() if x.startswith("Sweep s: "))[9:-1]


def folders():
    return sorted(path.name for path in Path("s").glob("[!.]*/"))


def test_an_axis_that_includes_the_default_trains_only_the_new_jobs_and_counts_each_once(sweep):
    assert sweep(f"{SWEEP} algo.lr=1e-3,3e-3") == "2 finished"
    assert sweep(f"{SWEEP} algo.lr=1e-3,3e-3 algo.clip=0.2,0.1") == "2 already finished, 2 finished"
    assert marl.load_results("s")["status"].tolist() == ["finished"] * 4


def test_other_spellings_of_a_job_find_its_folder(sweep):
    Path("mine.yaml").write_text("algo: {clip: 0.1}\n")
    assert sweep(f"{SWEEP} algo.clip=0.2,0.1") == "2 finished"
    for spelling in [
        "",
        "experiment=mine.yaml",
        "+c=0.1 algo.clip=${c}",
        "model=mlp seed=0",
        "experiment=mine.yaml ~algo.clip",
    ]:
        assert sweep(f"{SWEEP} {spelling}") == "1 already finished", spelling
    assert sweep(f"{SWEEP} algo=marl.algorithms.ppo.MAPPO,mappo algo.clip=0.1,1e-1") == "1 already finished"
    assert folders() == ["algo.clip=0.1", "algo.clip=0.2"]


def test_a_job_that_never_started_is_not_counted_beside_itself(sweep):
    sweep(f"{SWEEP} seed=0,1 algo.gamma=0.99")
    shutil.rmtree("s/seed=1")
    assert sweep(f"{SWEEP} seed=0,1 algo.clip=0.2") == "1 already finished, 1 finished"
    shutil.rmtree("s/seed=1")
    assert sweep(f"{SWEEP} seed=1 algo.clip=0.1,0.2") == "2 finished"
    assert folders() == ["algo.clip=0.1,seed=1", "seed=0", "seed=1"] and len(marl.load_results("s")) == 3


def test_jobs_that_differ_only_in_frames_or_seeds_stay_apart(sweep):
    line = f"train -m task=matrix {TINY} +n=8,16 frames=${{n}}"
    assert [sweep(line), sweep(line)] == ["2 finished", "2 already finished"]
    assert [marl.Run(f"s/n={n}").summary["frames"] for n in (8, 16)] == [8, 16]
    shutil.rmtree("s")
    assert sweep(f"{SWEEP} seeds=[0],[1]") == "2 finished"
    assert sweep(f"{SWEEP} seeds=[1],[2] algo.clip=0.2") == "1 already finished, 1 finished"


def test_a_stack_under_a_new_axis_gets_its_new_seed_in_its_own_folder(sweep):
    sweep(f"{SWEEP} seeds=[0] stack.algo.lr=[0.1]")
    assert sweep(f"{SWEEP} seeds=[0,1] stack.algo.lr=[0.1] algo.clip=0.2,0.1") == "2 finished"
    assert folders() == ["algo.clip=0.1", "job"] and len(marl.load_results("s")) == 4


def test_a_job_keeps_its_number_when_others_are_finished(sweep):
    line = f"{SWEEP} seed=${{hydra:job.num}} algo.lr=0.1"
    assert [sweep(line), sweep(f"{line},0.2")] == ["1 finished", "1 already finished, 1 finished"]
    assert marl.Run("s/algo.lr=0.2").config["seed"] == 1


def test_a_search_reuses_the_jobs_of_a_grid(sweep):
    sweep(SWEEP)
    search = "hydra/sweeper=optuna hydra.sweeper.n_trials=1 algo.clip=choice(0.2)"
    assert sweep(f"{SWEEP} {search}") == "1 already finished"


def test_finished_jobs_are_not_composed_one_by_one(sweep, monkeypatch):
    sweep(f"{SWEEP} seed=0,1,2")
    calls, load = [], Loader.load_sweep_config
    monkeypatch.setattr(Loader, "load_sweep_config", lambda *args: calls.append(args) or load(*args))
    assert sweep(f"{SWEEP} seed=0,1,2") == "3 already finished" and len(calls) == 1


def test_the_overrides_that_a_sweep_has_stored_are_never_evaluated(sweep):
    Path("s").mkdir()
    Path("planted.py").write_text("open('ran', 'w')")
    jobs = {"a": ["task=planted.py"], "b": ["seed=${nothing}"], "c": ["not an override ["]}
    Path("s/sweep.json").write_text(json.dumps({"format_version": 1, "jobs": jobs}))
    assert sweep(SWEEP) == "1 finished" and not Path("ran").exists()


@pytest.mark.parametrize(("source", "job"), [("v1-7a578a9/sweep", "seed=1"), ("v1", "algo=mappo")])
def test_a_job_that_an_earlier_release_stored_is_found_under_a_new_axis(sweep, source, job):
    shutil.copytree(STORED / source / job, f"s/{job}")
    shutil.copy(STORED / source / "sweep.json", "s")
    overrides = " ".join(json.loads(Path("s/sweep.json").read_text())["jobs"][job])
    assert sweep(f"train -m {overrides} algo.clip=0.2,0.1 run_dir=s") == "1 already finished, 1 finished"
