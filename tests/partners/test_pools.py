"""Kept checkpoints, the names by which they are given, and pools of them."""

import shutil
from pathlib import Path

import pytest
import torch

import marl
from marl.algorithms.ppo import MAPPO
from marl.games.speaker_listener import SpeakerListener
from marl.games.spread import Spread
from marl.partners.pools import Cohort, Deal
from marl.runs.folder import RunFolder
from marl.runs.kept import kept_frames
from marl.training.execution import Execution
from tests.partners.test_partners import weights
from tests.support.rivals import Duel, Hands, rock
from tests.support.shortcuts import collect, trainer

CPU = torch.device("cpu")


@pytest.mark.parametrize(("size", "envs"), [(2, 1), (3, 8), (8, 64), (15, 16), (64, 64), (100, 12), (7, 1000)])
def test_a_deal_gives_each_partner_the_same_chance_and_a_row_to_each_env(size, envs):
    deal = Deal(size, envs, CPU)
    members = deal.member(torch.arange(size)[:, None].expand(size, envs))
    assert members.flatten().bincount().tolist() == [envs] * size
    rows = deal.row_of(members)
    assert deal.rows()[rows].equal(torch.arange(envs).expand(size, envs)) and (rows // deal.width).equal(members)
    assert len(deal.rows()) < envs + 2 * size
    assert envs < 1000 or members[:, :70].flatten().bincount().sub(70).abs().max() <= 2 * size


@pytest.mark.parametrize("compiled", [False, True])
def test_each_member_of_a_cohort_plays_as_it_does_alone(brief, compiled, interpreted):
    brief("spread", model="gru", seeds=[0, 1, 2], run_dir="a", **{"task.max_steps": 3})
    brief("spread", seeds=[0, 1], run_dir="b", **{"task.max_steps": 3})
    names = ["a/seed_0", "b/seed_0", "a/seed_1", "b/seed_1", "a/seed_2"]
    task = Spread(max_steps=3)

    def play(partner, execution=None):
        groups = {"agent": {"policy": partner, "seats": [1]}}
        return trainer(task, MAPPO(steps=6), seeds=(5, 6), num_envs=7, groups=groups, execution=execution)

    run = play(names, Execution(compiled))
    pool, batch = run.policy.seatings[0].partner, collect(run)
    assert [type(member) for member in pool.members] == [Cohort, Cohort] and pool.encoder.state_size == 64
    drawn = batch["agent", "partner_of_seating_0"][..., 0, 0]
    assert drawn.unique().tolist() == [0, 1, 2, 3, 4]
    for index, name in enumerate(sorted(names)):
        alone = collect(play(name))["agent", "action"]
        assert alone[drawn == index].equal(batch["agent", "action"][drawn == index])
        assert not alone.equal(batch["agent", "action"])
    assert not compiled or not run.compiler.eager


def test_a_loss_gets_the_next_actions_that_a_cohort_took(brief):
    brief("speaker_listener", model="gru", seeds=[0, 1, 2], run_dir="a")
    run = trainer(SpeakerListener(), MAPPO(steps=3), groups={"listener": {"policy": [f"a/seed_{i}" for i in range(3)]}})
    batch = collect(run)[:, [5, 5, 0, 7, 2]]
    taken = run.policy.actors[1].next_distribution(batch).sample(torch.zeros(1, 5, 3, 1, 2))["listener", "action"]
    assert taken[:, :, :2].equal(batch["listener", "action"][:, :, 1:]) and len(taken.unique()) > 1


def test_a_pool_that_was_stored_before_cohorts_draws_as_it_did(brief):
    folder = RunFolder(brief(Hands(), **{"groups.player.policy": [brief(Hands())] * 2, "groups.player.seats": [1]}))
    assert len(marl.load(folder).seatings[0].partner.members) == 1
    old = {
        run: {key: x for key, x in own.items() if key not in ("stacks", "met")}
        for run, own in folder.borrowed().items()
    }
    folder.save("borrowed", {"runs": old})
    assert len(marl.load(folder).seatings[0].partner.members) == 2


def test_too_many_partners_that_run_alone_are_refused(brief):
    with pytest.raises(marl.UserError, match="more than 64 partners that each need a forward pass"):
        brief(Duel(), **{"groups.right.policy": [rock] * 65})


def test_each_seed_keeps_evenly_spaced_policies(brief):
    runs = brief(Hands(), seeds=[0, 1], frames=190, **{"checkpoint.keep": 3})
    shorter = brief(Hands(), seeds=[0, 1], frames=128)
    for run, short in zip(runs, shorter, strict=True):
        assert kept_frames(run) == [64, 128, 192]
        assert weights(run, 0, "192").equal(weights(run, 0)) and weights(run, 0, "128").equal(weights(short, 0))
    assert marl.evaluate(marl.load(runs[1].dir / "checkpoints/128.pt")) == marl.evaluate(marl.load(short, "last"))


def test_a_run_that_is_resumed_for_longer_keeps_as_many_and_loses_none(brief):
    whole, half = (brief(Hands(), frames=frames, **{"checkpoint.keep": 2}) for frames in (256, 128))
    shutil.copy(half.dir / "checkpoints/128.pt", half.dir / "checkpoints/160.pt")  # As if it was killed after that.
    marl.resume(half, frames=256)
    assert kept_frames(half) == kept_frames(whole) == [128, 256]
    assert weights(half, 0, "256").equal(weights(whole, 0, "256"))
    assert [file.name for file in (half.dir / "checkpoints/earlier").iterdir()] == ["64.pt"]
    assert marl.load(half.dir / "checkpoints/earlier/64.pt").stack == 1


def test_fictitious_co_play_is_two_commands(cli):
    small = "train task=lever frames=12 num_envs=4 algo.steps=1 eval.episodes=4 device=cpu"
    assert cli(f"{small} seeds=[1,2] checkpoint.keep=3 run_dir=a=[1]")[0] == 0
    for i, (glob, count) in enumerate({"*/checkpoints/[0-9]*.pt": 6, "*/checkpoints/*.pt": 10, "seed_?": 2}.items()):
        shutil.copytree("a=[1]", f"pool{i}")
        assert cli(f"{small} groups.player.policy=pool{i}/{glob} groups.player.seats=random run_dir=fcp{i}")[0] == 0
        assert len(marl.Run(f"fcp{i}").config["groups"]["player"]["policy"]) == count
    pool = marl.Run("fcp0").config["groups"]["player"]["policy"]
    assert [Path(file).stem for file in pool] == ["4", "8", "12"] * 2
    assert cli("eval pool0/seed_1/checkpoints/4.pt partners.player/1=a=[1]/*/checkpoints/8.pt")[0] == 0
    assert cli(f"{small} init_from=pool0/seed_1/checkpoints/4.pt run_dir=warm")[0] == 0
    assert len(marl.crossplay("pool0/*/checkpoints/[48].pt")["runs"]) == 4


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a/checkpoints/[0-9]*.pt", r"matches no run folder or checkpoint.*checkpoint\.keep"),
        ("a/checkpoints/7.pt", r"no checkpoint .*7\.pt\. That folder has best\.pt, last\.pt"),
        ("copy.pt", "copy the whole run"),
    ],
)
def test_a_name_that_leads_to_no_policy_is_refused(brief, name, cause):
    shutil.copy(brief(Duel(), run_dir="a").dir / "checkpoints/best.pt", "copy.pt")
    with pytest.raises(marl.UserError, match=cause):
        brief(Duel(), **{"groups.right.policy": name})
