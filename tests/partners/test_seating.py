import pytest
import torch

import marl
from marl.algorithms.ppo import MAPPO
from marl.nets.players import ScriptedPlayer
from marl.nets.policy import Policy
from marl.partners.seating import Seating
from marl.runs.folder import RunFolder
from marl.training.execution import Execution
from marl.training.rollout import make_rollout
from tests.partners.test_held_out import birds
from tests.support.rivals import Hands, paper, rock, scissors
from tests.support.shortcuts import always_output, trainer
from tests.support.stored_runs import store_as_version_1


@pytest.mark.parametrize("compiled", [False, True])
def test_partners_play_their_seats_in_each_env_of_each_seed(compiled, interpreted):
    run = trainer(Hands(), MAPPO(), seeds=(0, 1), num_envs=3, execution=Execution(compiled))
    (actor,) = run.policy.actors
    always_output(actor.body, 100 * torch.eye(3)[2])
    hands = torch.tensor([[[0, 1], [2, 0], [2, 2]], [[1, 1], [0, 2], [2, 1]]])
    seatings = [Seating(ScriptedPlayer(actor.group, script), hands == i) for i, script in enumerate((rock, paper))]
    policy = Policy(run.rng, run.policy.contract, run.policy.model, [actor], seatings)
    batch = make_rollout(run.env, policy, 4, run.rng, run.compiler).collect(run.rng)
    assert (batch["player", "action"] == hands.unsqueeze(2)).all()
    assert not compiled or not run.compiler.eager


def test_a_partner_keeps_a_memory_apart_from_that_of_its_group(brief):
    policy = marl.load(brief(Hands(), model="gru", **{"model.memory_size": 4}))
    first, second = (marl.load(brief(Hands(), model="gru", seed=seed)) for seed in (1, 2))
    both_seated = marl.evaluate(policy, seed=0, partners={"player/0": first, "player/1": second})
    one_seated = marl.evaluate(first, seed=0, partners={"player/1": second})
    assert both_seated == {name: one_seated[name] for name in both_seated}


def test_two_pools_in_one_group_draw_apart(brief):
    policy, pool = marl.load(brief(Hands())), [rock, scissors]
    returns = {
        marl.evaluate(policy, 1, seed=seed, partners={"player/0": pool, "player/1": pool})["return/player/0"]
        for seed in range(12)
    }
    assert returns == {-3, 0, 3}


class Visit(marl.Callback):
    def __init__(self, speaker):
        self.speaker = speaker

    def on_evaluation(self, training, scores):
        training.validate({"speaker": self.speaker})


def test_a_partner_in_a_validation_is_checked_like_any_other(brief):
    speaker = str(brief(**birds("a.csv", slice(60))).dir)
    with pytest.raises(marl.UserError, match="standardised by other"):
        brief(callbacks=[Visit(speaker)], **birds("b.csv", slice(60, 120)))


@pytest.fixture
def talkers(brief):
    """A run of tag whose three adversaries choose whether to talk, and the keys of a run beside them."""
    keys = {"task.max_steps": 4, "frames": 32}
    return str(brief("tag", **keys, **{"groups.adversary.model": "ic3net"}).dir), keys


def test_a_stored_partner_is_as_greedy_in_a_pool_as_alone(brief, talkers):
    run, keys = talkers
    alone, pooled = (brief("tag", **keys, **{"groups.adversary.policy": x}) for x in (run, [run, run]))
    assert pooled.metrics == alone.metrics and pooled.summary["eval"] == alone.summary["eval"]


def test_a_pool_of_format_1_goes_on_sampling_its_gates(brief, talkers):
    run, keys = talkers
    folder = RunFolder(brief("tag", **keys, **{"groups.adversary.policy": [run, run]}))
    copies = {name: record.copy() for name, record in folder.borrowed().items()}
    for record in copies.values():
        del record["samples_gates"]
    folder.save("borrowed", {"format_version": 1, "runs": copies})
    store_as_version_1(folder, folder.config)
    greedy = marl.evaluate(marl.load(folder), 256, partners={"adversary": run})
    sampled = marl.evaluate(marl.load(folder), 256)
    assert sampled["return"] != greedy["return"]
    folder.upgrade()
    assert marl.evaluate(marl.load(folder), 256) == sampled
