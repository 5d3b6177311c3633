import pytest
import torch

import marl
from marl.algorithms.ppo import MAPPO
from marl.nets.players import ScriptedPlayer
from marl.nets.policy import Policy
from marl.partners.seating import Seating
from marl.training.execution import Execution
from marl.training.rollout import make_rollout
from tests.partners.test_held_out import birds
from tests.support.rivals import Hands, paper, rock, scissors
from tests.support.shortcuts import always_output, trainer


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
