import contextlib
from pathlib import Path

import pytest
import torch

import marl
from marl.checking.probe import Probe
from marl.envs.adapters.snapshots import restore, snapshot
from marl.envs.adapters.vmas import _vmas
from marl.games import vmas_speaker_listener
from marl.runs.folder import RunFolder
from tests.support.shortcuts import assert_identical_runs
from tests.support.stored_runs import store_as_version_1

SCENARIOS = [*_vmas().scenarios, *_vmas().mpe_scenarios, *_vmas().debug_scenarios, "speaker_listener"]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_scenario_trains_on_discrete_actions(brief, scenario):
    task = marl.VMAS(scenario=scenario, continuous_actions=False, max_steps=2)
    run = brief(task, num_envs=2, frames=4, **{"algo.steps": 2, "eval.episodes": 2})
    assert 1 <= run.summary["eval"]["length"] <= 2


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.sampled(every=7)
def test_every_scenario_keeps_to_its_specs_and_restores_exactly_on_continuous_actions(scenario):
    task = marl.VMAS(scenario=scenario, max_steps=4)
    one, other = (Probe(task, torch.device("cpu")) for _ in range(2))
    one.start(seed=1)
    one.go_on(2, through_endings=True)
    other.start(seed=2)
    torch.save(snapshot(one.env), "state.pt")
    restore(other.env, torch.load("state.pt", weights_only=True))
    other.take_over(one)
    for ours, theirs in zip(one.go_on(3, True), other.go_on(3, True), strict=True):
        assert all(torch.equal(ours[key], theirs[key]) for key in ours)


def test_the_time_limit_is_a_truncation():
    after = marl.make_env("vmas", 1, scenario="simple_spread", max_steps=3).rollout(9)["next"]
    assert after["truncated"].flatten().tolist() == [False, False, True] and not after["terminated"].any()


def test_another_env_does_not_disturb_the_random_stream():
    def second_episode(disturb):
        env = marl.make_env("vmas", 2, seed=3)
        env.reset()
        if disturb:
            marl.make_env("vmas", 2, seed=9).reset()
        return env.reset()["agent", "observation"]

    assert torch.equal(second_episode(False), second_episode(True))


@pytest.mark.slow
def test_a_run_resumes_exactly(brief):
    task = marl.VMAS(max_steps=5)
    assert_identical_runs(brief(task, frames=128), marl.resume(brief(task), frames=128))


def test_unlike_agents_get_groups_of_their_own():
    groups = marl.make_env("vmas", scenario="simple_tag").contract.groups
    assert {group.name: group.n_agents for group in groups} == {"adversary": 3, "agent": 1}


@pytest.mark.parametrize(
    ("scenario", "n_goals"),
    [("simple_speaker_listener", 3), ("simple_reference", 9), ("simple_adversary", 2), ("simple_push", 2)],
)
def test_each_env_and_episode_has_a_goal_of_its_own_and_plays_as_vmas_does_with_that_goal(scenario, n_goals):
    def goals():
        return list(zip(*(goal.index.tolist() for goal in ours.scenario.goals), strict=True))

    env = marl.make_env("vmas", 64, scenario=scenario)
    env.reset()
    ours = env.base_env._vmas
    first = goals()
    step = env.reset(env.fake_tensordict().set("_reset", torch.arange(64)[:, None] < 32))
    assert len(set(first)) == n_goals and goals()[:32] != first[:32] and goals()[32:] == first[32:]

    env.step(env.rand_action(step))
    theirs, compared = _vmas().make_env(scenario, 64, seed=0), set()
    while len(compared) < n_goals:
        theirs.reset()
        for entity, twin in zip(ours.world.entities, theirs.world.entities, strict=True):
            vars(twin.state).update(vars(entity.state))
        targets = [getattr(agent, "goal", None) or agent.goal_b for agent in theirs.agents]
        goal = tuple(theirs.world.landmarks.index(target) for target in targets[: len(first[0])])
        rows = torch.tensor([drawn == goal for drawn in goals()])
        for a, b in zip(*(x.get_from_scenario(True, True, False, False) for x in (ours, theirs)), strict=True):
            torch.testing.assert_close([x[rows] for x in a], [x[rows] for x in b])
        compared |= {goal} if rows.any() else set()


def test_a_scenario_of_ones_own_with_one_goal_for_all_envs_needs_the_key(brief):
    scenario = "vmas.scenarios.mpe.simple_speaker_listener.Scenario"
    with pytest.raises(marl.UserError, match=r"task\.shared_goal=true"):
        brief(marl.VMAS(scenario=scenario))
    seen = marl.make_env("vmas", 64, scenario=scenario, shared_goal=True).reset()["speaker", "observation"]
    assert len(seen.unique(dim=0)) == 1


def test_a_stored_run_keeps_its_shared_goal(brief):
    folder = RunFolder(brief(marl.VMAS(scenario="simple_push", max_steps=2, shared_goal=True)))
    config = folder.config
    task = {key: x for key, x in config["task"].items() if not isinstance(x, bool) or key == "continuous_actions"}
    store_as_version_1(folder, config | {"task": task})
    assert folder.config == config and marl.evaluate(marl.load(folder)) == folder.summary["eval"]


def test_a_users_scenario_file_trains_and_is_found_from_another_folder(brief, tmp_path):
    Path("mine.py").write_text(Path(vmas_speaker_listener.__file__).read_text())
    run = brief("vmas", **{"task.scenario": "mine.py", "task.max_steps": 3})
    expected = run.summary["eval"]
    with contextlib.chdir(tmp_path.parent):
        assert marl.evaluate(marl.load(tmp_path / run.dir)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [({"scenario": "navigaton"}, "Did you mean 'navigation'"), ({"options": {"n_agent": 3}}, "n_agent")],
)
def test_a_misspelling_is_refused(options, message):
    with pytest.raises(marl.UserError, match=message):
        marl.make_env("vmas", **options)
