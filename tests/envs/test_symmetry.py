"""Declared symmetries, their check, and other-play."""

import pytest
import torch
from torchrl.data import Binary, Categorical

import marl
from marl.checking.symmetries import check_symmetries
from marl.games.hanabi import Hanabi
from marl.games.lever import Lever
from marl.runs.folder import RunFolder

CPU = torch.device("cpu")


class Doors(marl.SymmetricGame):
    """Two agents see which of three doors is open, and are paid for going through it. The next door is locked."""

    max_steps = 3

    def specs(self):
        return {"agent": marl.Agents(Binary(3, dtype=torch.bool), {"door": Categorical(3), "wave": Categorical(2)}, 2)}

    def reset(self, rng):
        return {"open": rng.integers(3), "locked": rng.integers(3)}

    def step(self, state, actions, rng):
        paid = (actions["agent"]["door"] == state["open"][:, None]).float()
        return marl.Step({**state, "open": rng.integers(3)}, {"agent": paid})

    def observe(self, state):
        return {"agent": (state["open"][:, None, None] == torch.arange(3)).expand(-1, 2, -1)}

    def action_mask(self, state):
        return {"agent": {"door": (state["locked"][:, None, None] != torch.arange(3)).expand(-1, 2, -1)}}

    def answers(self, state):
        return {"agent": {"door": state["open"][:, None].expand(-1, 2)}}

    def symmetry(self, rng):
        return rng.permutation(3)

    def relabel_observation(self, group, observation, symmetry):
        return observation.gather(-1, symmetry)

    def restore_action(self, group, action, symmetry):
        return {**action, "door": symmetry.gather(-1, action["door"][..., None])[..., 0]}

    def relabel_state(self, state, symmetry):
        return {name: (symmetry == state[name][:, None]).long().argmax(1) for name in ("open", "locked")}


class Inverted(Doors):
    def restore_action(self, group, action, symmetry):
        return super().restore_action(group, action, symmetry.argsort())


class Favoured(Doors):
    def step(self, state, actions, rng):
        step = super().step(state, actions, rng)
        return marl.Step(step.state, {"agent": step.reward["agent"] * (1 + state["open"][:, None])})


class Colourblind(Hanabi):
    def relabel_observation(self, group, observation, symmetry):
        return torch.cat(
            [super().relabel_observation(group, observation, symmetry)[..., :-7], observation[..., -7:]], 2
        )


@pytest.mark.parametrize("game", [Doors(), Lever(), Hanabi(), Hanabi(variant="full", n_agents=3)], ids=repr)
def test_a_declared_symmetry_is_one(game):
    assert check_symmetries(game, CPU) is None


@pytest.mark.parametrize(
    ("game", "entry"), [(Inverted(), "action_mask"), (Favoured(), "reward"), (Colourblind(), "observation")]
)
def test_the_check_finds_one_that_is_not(game, entry):
    with pytest.raises(marl.UserError, match=f"Relabelling changes the game: at step [0-9]+, {entry}"):
        check_symmetries(game, CPU)


def test_each_agent_has_names_of_its_own_for_an_episode_and_none_in_the_test():
    env = marl.make_env(Doors(other_play=True), 3000, guard="off")
    step = env.reset()
    seen, locked = (
        step["agent", "observation"].long().argmax(-1),
        step["agent", "action_mask", "door"].long().argmin(-1),
    )
    assert (seen[:, 0] == seen[:, 1]).float().mean() == pytest.approx(1 / 3, abs=0.03)
    assert torch.equal(seen, step["agent", "answer", "door"])
    assert torch.equal(seen == locked, (env.state["open"] == env.state["locked"])[:, None].expand(-1, 2))
    step = env.step(env.rand_action(step).set(("agent", "action", "door"), seen))["next"]
    assert step["agent", "reward"].eq(1).all()
    assert torch.equal(step["agent", "action_mask", "door"].long().argmin(-1), locked)
    test = marl.make_env(Doors(other_play=True), 100, split="test").reset()["agent", "observation"]
    assert torch.equal(test[:, 0], test[:, 1])


def test_other_play_is_inside_an_added_channel():
    seen = marl.make_env("hanabi", 64, other_play=True, channel={"vocab_size": 2}).reset()["player", "observation"]
    plain = marl.make_env("hanabi", 64).reset()["player", "observation"]
    assert torch.equal(seen["own"].sum(-1), plain.sum(-1)) and not torch.equal(seen["own"], plain)


def test_a_central_critic_sees_the_true_state_and_each_agents_names():
    step, plain = (marl.make_env("hanabi", 64, other_play=on).reset() for on in (True, False))
    assert step["state", "own"].equal(plain["state"])
    assert step["state", "seen", "player", "1"].equal(step["player", "observation"][:, 1])


def test_a_game_that_declares_nothing_is_refused():
    class Silent(Doors):
        symmetry = marl.SymmetricGame.symmetry

    with pytest.raises(marl.UserError, match="needs the symmetries of Silent"):
        marl.make_env(Silent(other_play=True))


@pytest.mark.slow
def test_other_play_compiles_for_a_game_of_ones_own_and_learns():
    keys = {"frames": 10_000, "compile": True, "algo.steps": 3, "algo.lr": 0.02, "eval.episodes": 300}
    run = marl.train(Doors(other_play=True), device="cpu", **keys)
    assert run.summary["eval"]["return"] == pytest.approx(2, abs=0.2)  # The open door is locked one time in three.


def test_a_lever_run_that_was_stored_without_symmetries_resumes():
    run = RunFolder(marl.train("lever", frames=64, compile=False, device="cpu", **{"task.other_play": True}))
    stored = run.load("last")
    del stored["rollout"]["env"]["state"]["_symmetry/player"]
    run.save("last", stored)
    assert run.load("last")["rollout"]["env"]["state"]["_symmetry/player"].unique().tolist() == list(range(9))
    assert marl.resume(run, frames=128).summary["frames"] == 128
