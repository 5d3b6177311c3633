import multiprocessing
import os
import resource
import shutil
import time

import pytest
import torch

import marl
from experiments import kills
from marl.algorithms.ppo import MAPPO
from marl.runs import locks
from marl.runs.folder import RunFolder
from marl.training.optimiser import Optimiser
from tests.support.probes import Walk
from tests.support.shortcuts import assert_identical_runs

FORK = multiprocessing.get_context("fork")
OFTEN = {"checkpoint.every": 32, "eval.every": 32}


@pytest.mark.slow
def test_killed_processes_end_as_an_unbroken_run(tmp_path):
    fell, equal = kills.trial(tmp_path, kills=5)
    assert equal and fell.total() - fell["already finished"] >= 2


@pytest.mark.slow
@pytest.mark.parametrize("saves", [0, 1])
def test_a_stack_cut_between_the_checkpoints_of_its_seeds_goes_on_whole(brief, monkeypatch, saves):
    config, save, seen = {"seeds": [0, 1], "frames": 96, **OFTEN}, RunFolder.save, []

    def cut(self, name, checkpoint):
        seen.extend([name] * (name == "last" and self.dir.name == "seed_1"))
        if len(seen) > saves:
            raise KeyboardInterrupt
        save(self, name, checkpoint)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save", cut)
        brief(Walk(), run_dir="cut", **config)
    for ours, whole in zip(marl.resume("cut"), brief(Walk(), **config), strict=True):
        assert ours.summary["stacked_seeds"] == 2
        assert_identical_runs(ours, whole)


def test_a_command_cut_while_making_its_folders_can_be_repeated(brief, monkeypatch):
    create = RunFolder.create

    def cut(self, *arguments):
        create(self, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "create", cut)
        brief(Walk(), run_dir="cut", seeds=[7, 8])
    with pytest.raises(marl.UserError, match="run that again"):
        marl.resume("cut")
    brief(Walk(), run_dir="cut", seeds=[0, 1])
    assert [run.dir.name for run in marl.resume("cut")] == ["seed_0", "seed_1"]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "file"), [(60_000, "best.pt"), (250_000, "last.pt")])
def test_a_full_disk_leaves_the_checkpoints_whole(brief, limit, file):
    run = brief(Walk(), **OFTEN, **{"model.hidden": [128, 128]})
    before, said = (run.dir / "checkpoints/last.pt").read_bytes(), FORK.SimpleQueue()

    def resume():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        try:
            marl.resume(run, frames=128)
        except Exception as error:
            said.put((isinstance(error, marl.UserError), str(error)))

    (process := FORK.Process(target=resume)).start()
    process.join()
    assert not said.empty()
    short, message = said.get()
    assert short and f"Cannot write {run.dir}/checkpoints/{file}" in message
    assert (run.dir / "checkpoints/last.pt").read_bytes() == before and not list(run.dir.rglob("*.tmp"))
    whole = brief(Walk(), frames=128, **OFTEN, **{"model.hidden": [128, 128]})
    assert_identical_runs(marl.resume(run, frames=128), whole)


def test_an_unwritable_folder_is_named(brief, monkeypatch):
    run, said = brief(Walk()), FORK.SimpleQueue()
    monkeypatch.chdir(run.dir)

    def resume():
        for path in (".", "checkpoints"):
            os.chmod(path, 0o555)
        if not os.getuid():  # root may write anywhere.
            os.setuid(65534)
        with pytest.raises(marl.UserError) as error:
            RunFolder(".").save("last", {})
        said.put(str(error.value))

    (process := FORK.Process(target=resume)).start()
    process.join()
    for path in (".", "checkpoints"):
        os.chmod(path, 0o755)
    assert not said.empty() and "last.pt: Permission denied" in said.get()
    assert RunFolder(".").load("last")["frames"] == 64


def cut(data):
    return data[: len(data) // 2]


def altered(data):
    """One bit of a weight, which torch would load as it is."""
    weights = torch.load("run/checkpoints/best.pt")["policy"].values()
    at = data.index(max(weights, key=torch.numel).numpy().tobytes()[:64])
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [cut, altered, lambda data: b""])
@pytest.mark.parametrize(("name", "source"), [("last", "previous"), ("best", "last")])
def test_a_damaged_checkpoint_is_named_and_the_way_back_works(brief, damage, name, source):
    run = brief(Walk(), run_dir="run", **OFTEN)
    whole, path = marl.Run(shutil.copytree(run, "whole")), run.dir / f"checkpoints/{name}.pt"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(marl.UserError, match=rf"{name}.pt is damaged.*Move it away.*{source}.pt: marl resume run"):
        marl.load(run, name)
    path.unlink()
    assert_identical_runs(marl.resume(run), whole)


@pytest.mark.slow
def test_two_processes_cannot_write_to_one_run(brief):
    runs, holding = brief(Walk(), seeds=[0, 1], run_dir="run"), FORK.Event()

    def hold():
        with locks.writing([runs[1].dir]):
            holding.set()
            time.sleep(60)

    (process := FORK.Process(target=hold)).start()
    holding.wait(30)
    with pytest.raises(marl.UserError, match="Another process is training in run/seed_1"):
        marl.resume("run", frames=96)
    process.kill()
    assert [run.summary["frames"] for run in marl.resume("run", frames=96)] == [96, 96]


def test_a_run_holds_its_folder_while_it_trains(brief, monkeypatch):
    monkeypatch.setattr(locks, "_WAIT_S", 0)
    anneal, refused = Optimiser.anneal, []

    def intrude(self, frames):
        with pytest.raises(marl.UserError, match="Another process"), locks.writing([RunFolder("run").dir]):
            pass
        refused.append(frames)
        anneal(self, frames)

    monkeypatch.setattr(Optimiser, "anneal", intrude)
    marl.resume(brief(Walk(), run_dir="run"), frames=96)
    assert refused == [0, 32, 64]


class Blinds(Walk):
    def observe(self, state):
        return {"agent": state["x"][..., None].sqrt()}


class BadAtValidation(Walk):
    def prepare(self, device, split):
        self.scale = torch.nan if split == "validation" else 1.0

    def step(self, state, actions, rng):
        return marl.Step(state, state["x"] * self.scale)


@pytest.mark.parametrize(("task", "name"), [(Blinds, "agent.observation"), (BadAtValidation, "validation/return")])
def test_a_nan_is_named_and_picks_no_best_checkpoint(brief, task, name):
    with pytest.raises(marl.UserError, match=f"^{name} is NaN"):
        brief(task(), run_dir="run")
    assert marl.Run("run").summary["status"] == "failed" and not RunFolder("run").has("best")


@pytest.fixture
def spoil_listener(monkeypatch):
    """After 64 frames, the listener of the seed that has a learning rate of 1 gets a NaN gradient."""
    differentiate = Optimiser.differentiate

    def spoilt(self, loss):
        differentiate(self, loss)
        actor = self._parts["actor"]
        actor.gradient[:, -1] += torch.where((actor.rate[:, 0] == 1) & (self.steps >= 2), torch.nan, 0)

    monkeypatch.setattr(Optimiser, "differentiate", spoilt)
    return {"algo.minibatches": 1, "algo.epochs": 1, "frames": 128, **OFTEN}


def test_a_nan_gradient_names_its_group_and_keeps_the_good_weights(brief, spoil_listener):
    with pytest.raises(marl.UserError, match=r"grad_norm_actor is NaN .* 64 frames, in the weights of listener\."):
        brief("referential", MAPPO(lr=1.0), run_dir="run", **spoil_listener)
    assert all(p.isfinite().all() for name in ("best", "last") for p in marl.load("run", name).parameters())


def test_a_diverged_seed_leaves_the_others_of_its_stack_unharmed(brief, spoil_listener):
    with pytest.raises(marl.UserError, match=r"1 of 3 seeds failed.\n  run/algo.lr=1.*grad_norm_actor"):
        brief(run_dir="run", stack={"algo": {"lr": [1e-3, 1.0, 2e-3]}}, **spoil_listener)
    runs = {run.config["algo"]["lr"]: run for run in RunFolder.find("run")}
    assert {lr: run.summary["status"] for lr, run in runs.items()} == {1e-3: "finished", 1: "failed", 2e-3: "finished"}
    alone = brief(**{"algo.lr": 2e-3}, **spoil_listener)
    assert [row["frames"] for row in runs[2e-3].metrics] == [row["frames"] for row in alone.metrics]
    torch.testing.assert_close(
        runs[2e-3].load("last")["policy"], RunFolder(alone).load("last")["policy"], atol=1e-4, rtol=0
    )
