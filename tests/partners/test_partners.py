import shutil
from pathlib import Path

import pytest
import torch

import marl
from marl.algorithms.ppo import MAPPO
from marl.runs.folder import RunFolder
from tests.support.rivals import Corridor, Duel, Vault, paper, rock, scissors
from tests.support.shortcuts import ALGORITHMS, assert_identical_runs, collect, trainer


def weights(run, group, checkpoint="last"):
    stored = RunFolder(run).load(checkpoint)["policy"]
    return torch.cat([x.flatten() for key, x in stored.items() if key.startswith(f"{group}.")])


def test_a_random_partner_draws_evenly_among_legal_actions_in_evaluation_too(brief):
    run = brief(Corridor(), **{"groups.gate.policy": "random", "eval.episodes": 1000})
    assert run.summary["eval"]["return/runner"] == pytest.approx(4 * 2, abs=0.2)
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["tsp", "knapsack", "hummingbird"])
def test_random_picks_and_continuous_actions_pass_the_guard(brief, task):
    policy = marl.load(brief(task, **{"task.max_steps": 4} if task == "hummingbird" else {}))
    first, second = (marl.evaluate(policy, partners={policy.actors[0].group.name: "random"}) for _ in range(2))
    assert first == second != marl.evaluate(policy)


def test_a_learner_finds_the_answer_to_a_scripted_partner(brief):
    run = brief(Duel(), num_envs=64, frames=4096, **{"groups.right.policy": rock, "algo.lr": 0.01})
    assert run.summary["eval"]["return/left"] == 3 and run.summary["eval"]["won"] == 1


def test_a_script_gets_the_mask_the_agent_and_numbers_of_its_own():
    def last_legal(observation, action_mask):
        return (action_mask * torch.arange(4)).argmax(-1)

    def by_lot(observation, agent, rng):
        return torch.where(agent == 0, 1, rng.integers(2))

    assert (collect(trainer(Corridor(), MAPPO(), groups={"gate": {"policy": last_legal}}))["gate", "action"] == 3).all()
    guards = collect(trainer(Vault(), MAPPO(), groups={"guard": {"policy": by_lot}}))["guard", "action"].float()
    assert guards.mean((0, 1, 2)).tolist() == pytest.approx([1, 0.5, 0.5], abs=0.1)
    assert (guards[..., 1] != guards[..., 2]).float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (lambda observation: observation.float(), "It gave float32"),
        (lambda observation: 1, r"a row for each agent in each env\. It gave int64 \[\]"),
        (lambda observation: None, "must return a tensor"),
        (lambda observation: {"hand": observation}, r"must return a tensor, got \['hand'\]"),
        (lambda observation, state: observation, r"takes \(observation, state\)"),
        (lambda observation: observation * 0 + 3, "right.action"),
    ],
)
def test_a_wrong_script_is_refused_with_the_cause(brief, script, cause):
    with pytest.raises(marl.UserError, match=cause):
        brief(Duel(), **{"groups.right.policy": script})


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pool_draws_one_member_for_each_episode(compiled, interpreted):
    from marl.training.execution import Execution

    groups = {"right": {"policy": [rock, paper, scissors]}}
    run = trainer(Duel(), MAPPO(steps=4), num_envs=64, groups=groups, execution=Execution(compiled))
    batches = [run.rollout.collect(run.rng.fork(i)).clone() for i in range(3)]
    hands = torch.cat([batch["right", "action"] for batch in batches], 2).view(64, 4, 3)
    assert (hands == hands[..., :1]).all() and (hands[:, 0] != hands[:, 1]).any()
    assert (hands[..., 0].flatten().bincount() / 256).tolist() == pytest.approx([1 / 3] * 3, abs=0.1)
    assert not compiled or not run.compiler.eager


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_run_resumes_exactly_after_its_partners_have_gone(brief, algo):
    first, second = brief(Duel(), "iql"), brief(Duel(), model="gru")
    options = {"groups.right.policy": [first, second, "random", rock], "init_from": first, "eval.every": 32}
    whole, half = (brief(Duel(), algo, frames=frames, **options) for frames in (128, 64))
    shutil.rmtree(first), shutil.rmtree(second)
    assert_identical_runs(whole, marl.resume(half, frames=128))
    assert marl.evaluate(marl.load(whole)) == whole.summary["eval"]


def test_a_stored_partner_keeps_its_own_model_and_weights_and_a_teacher_is_the_same(brief):
    teacher = brief(algo="gumbel", **{"model.hidden": [16], "model.speaker": "gru"})
    pupil = brief(**{"groups.speaker.policy": teacher})
    assert weights(pupil, 0).equal(weights(teacher, 0, "best"))
    assert_identical_runs(pupil, brief(population={"teacher": str(teacher.dir), "frozen": ["speaker"]}))
    shutil.rmtree(teacher)
    assert weights(brief(**{"groups.speaker.policy": pupil}), 0).equal(weights(pupil, 0))


def test_each_seed_takes_the_same_seed_of_a_folder(brief):
    teachers = brief(seeds=[3, 4], run_dir="teachers")
    pupils = brief(seeds=[4, 3], **{"groups.speaker.policy": "teachers"})
    assert all(weights(a, 0).equal(weights(b, 0, "best")) for a, b in zip(pupils, teachers[::-1], strict=True))
    with pytest.raises(marl.UserError, match="0 have the seed 5"):
        brief(seed=5, init_from="teachers")


def test_gumbel_learns_from_a_pool_of_speakers_but_not_through_one_of_listeners(brief):
    stored = brief()
    assert brief(algo="gumbel", **{"groups.speaker.policy": [stored, "random"]}).summary["status"] == "finished"
    with pytest.raises(marl.UserError, match="gradients pass through 'listener'"):
        brief(algo="gumbel", **{"groups.listener.policy": [stored, "random"]})


def test_partners_follow_another_number_of_candidates(brief):
    stored = brief()
    run = brief(**{"task.n_candidates": 3, "groups.listener.policy": [stored, "random"]})
    policy, more = marl.load(run), {"task": {"n_candidates": 10}, "episodes": 2000}
    assert marl.evaluate(policy, **more)["success"] == pytest.approx(0.1, abs=0.03)


def test_a_partner_that_does_not_fit_is_refused_with_both_specs(brief):
    stored = brief(**{"task.vocab_size": 5})
    with pytest.raises(
        marl.UserError, match=r"'speaker' of .* does not fit.*0\.\.4.* there.*0\.\.6.* here.*config.yaml"
    ):
        brief(run_dir="new", **{"task.vocab_size": 7, "groups.speaker.policy": stored})
    assert not Path("new").exists()
    with pytest.raises(marl.UserError, match="has no group 'guard'"):
        brief(Vault(), **{"groups.guard.policy": stored})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups.left.policy": "random", "groups.right.policy": "random"}, "nobody would learn"),
        ({"groups.left.policy": "random", "groups.left.algo.lr": 0.1}, "groups.left.algo has no effect"),
        ({"groups.left.policy": []}, "from 1 to 10,000"),
        ({"groups.left.policy": "randon"}, "randon is no folder"),
        ({"groups.left.policy": True}, "must be random, a run folder"),
        ({"groups.lfet.policy": "random"}, "lfet"),
    ],
)
def test_a_policy_that_cannot_be_meant_is_refused(brief, options, cause):
    with pytest.raises(marl.UserError, match=cause):
        brief(Duel(), **options)


def test_the_code_of_a_partner_runs_only_if_this_run_names_it(cli):
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(12, 32)\n"
        "    def forward(self, observation): return super().forward(observation).view(-1, 4, 8)\n"
    )
    small = "train task.vocab_size=8 task.message_length=4 frames=1 num_envs=4 eval.episodes=4 device=cpu"
    assert cli(f"{small} run_dir=a=1 groups.speaker.network=net.py:Net")[0] == 0
    code, _, err = cli(f"{small} run_dir=b groups.speaker.policy=a=1")
    assert code == 1 and "code from outside marl: net.Net" in err
    assert cli(f"{small} run_dir=b groups.speaker.policy=a=1 groups.speaker.network=net.py:Net")[0] == 0


def test_a_warm_start_takes_the_layers_that_fit_and_says_so(brief, capsys):
    stored = brief(**{"task.vocab_size": 5})
    run = brief(init_from=stored, **{"task.vocab_size": 7, "task.n_candidates": 9, "algo.lr": 1e-12})
    start = run.summary["init_from"]
    assert (start["speaker"]["new"], start["listener"]["new"]) == (["body.last"], ["body.hidden.0"])
    assert "Taken: body.hidden.0" in capsys.readouterr().err
    then, now = (RunFolder(own).load("best")["policy"] for own in (stored, run))
    for key in ("0.body.hidden.0.weight", "1.body.last.weight", "1.candidate_code.weight"):
        torch.testing.assert_close(now[key], then[key])


def test_a_warm_start_of_one_group_leaves_the_others_new(brief):
    stored, still = brief(seed=1), {"algo.lr": 1e-12}
    warm, cold = brief(**{"groups.listener.init_from": stored}, **still), brief(**still)
    torch.testing.assert_close(weights(warm, 0), weights(cold, 0))
    torch.testing.assert_close(weights(warm, 1), weights(stored, 1, "best"))


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        (Vault(safes=5), {}, r"'thief'.*thief.observation is .*0\.\.7.* there.*0\.\.4.* here"),
        (Vault(), {"model.activation": "tanh"}, "relu there, but tanh here"),
        (Vault(), {"model.hidden": [7]}, "other sizes"),
    ],
)
def test_a_start_of_which_nothing_fits_is_refused(brief, task, options, cause):
    with pytest.raises(marl.UserError, match=cause):
        brief(task, **{"groups.thief.init_from": brief(Vault())}, **options)


def test_a_start_that_would_lose_a_layer_or_a_whole_group_is_refused(brief):
    with pytest.raises(marl.UserError, match=r"also has .*body\.hidden\.2"):
        brief(init_from=brief(**{"model.hidden": [64, 64, 64]}))
    with pytest.raises(marl.UserError, match=r"fit 'thief'.*groups\.NAME\.init_from"):
        brief(Vault(safes=5), init_from=brief(Vault()))


def test_a_group_that_had_no_network_starts_anew(brief):
    run = brief(Duel(), init_from=brief(Duel(), **{"groups.right.policy": "random"}))
    assert [bool(start["taken"]) for start in run.summary["init_from"].values()] == [True, False]


@pytest.mark.parametrize("key", ["init_from", "groups.listener.init_from"])
def test_a_warm_start_brings_its_normaliser_along(brief, key):
    stored = brief(**{"model.normalise": True})
    run = brief(**{key: stored})
    then, now = (RunFolder(own).load("last")["policy"] for own in (stored, run))
    counts = [name for name in then if name.endswith("moments.count") and (key == "init_from" or name[0] == "1")]
    assert counts and all(now[name].equal(2 * then[name]) for name in counts)
    assert run.config["model"]["normalise"] == (key == "init_from")
    shutil.rmtree(stored)
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]


def test_weights_for_raw_observations_are_not_put_behind_a_normaliser(brief):
    with pytest.raises(marl.UserError, match=r"raw observations.*model\.normalise=false"):
        brief(init_from=brief(), **{"model.normalise": True})


@pytest.mark.slow
def test_a_sweep_whose_start_brought_a_normaliser_can_be_repeated(brief, cli):
    line = f"train -m seed=1 init_from={brief(**{'model.normalise': True}).dir} frames=1 num_envs=4 run_dir=sweep"
    assert cli(line)[0] == 0 and "1 already finished" in cli(line)[1]
