"""An independent learner's weights do not depend on the size of another's gradient."""

import pytest
import torch
from torchrl.data import Categorical, Unbounded

from marl import Agents, Game, Step
from marl.algorithms.ddpg import IDDPG
from marl.algorithms.ppo import IPPO, MAPPO
from marl.algorithms.q_learning import IQL
from marl.algorithms.reinforce import Reinforce
from marl.algorithms.sac import ISAC
from marl.nets.models import MLP
from tests.support.shortcuts import trainer

REPLAY = {"warmup_frames": 0, "updates": 2, "batch_size": 16}
LIMITED = {"steps": 2, "max_grad_norm": 0.01}


class SideBySide(Game):
    """Two agents, in one group or in two, are paid for naming a sign. The second's pay is scaled."""

    scale: float = 1.0
    one_group: bool = False

    def specs(self):
        agents = Agents(Unbounded(1), Categorical(2), n=1 + self.one_group)
        return {"both": agents} if self.one_group else {"first": agents, "second": agents}

    def reset(self, rng):
        return {"x": rng.normal(2)}

    def step(self, state, actions, rng):
        right = torch.cat(list(actions.values()), 1) == (state["x"] > 0)
        return Step(state, self._by_group(right * torch.tensor([1, self.scale])), terminated=True)

    def observe(self, state):
        return self._by_group(state["x"][..., None])

    def _by_group(self, x):
        return {"both": x} if self.one_group else {"first": x[:, :1], "second": x[:, 1:]}


@pytest.mark.parametrize(
    ("algo", "one_group"),
    [
        *((IPPO(epochs=1, normalise_values=False, **LIMITED), x) for x in (False, True)),
        *((own, x) for own in (Reinforce(**LIMITED), IQL(**REPLAY, **LIMITED)) for x in (False, True)),
        (IDDPG(**REPLAY, **LIMITED), True),
        (ISAC(**REPLAY, **LIMITED), False),
    ],
    ids=lambda x: x if isinstance(x, bool) else type(x).__name__,
)
def test_scaling_one_agents_reward_leaves_the_other_as_it_was(algo, one_group):
    weights = []
    for scale in (1, 1000):
        run = trainer(SideBySide(scale=scale, one_group=one_group), algo, MLP(hidden=(8,), share_parameters=False))
        for _ in range(3):
            run.iterate()
        weights.append([weight[0] for weight in run.policy.actors[0].parameters()])
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("algo", "lengths"), [(IPPO, [1, 1]), (MAPPO, [0.6, 0.8])])
@pytest.mark.parametrize("one_group", [False, True])
def test_the_limit_is_for_each_independent_learner_or_for_a_whole_team(algo, lengths, one_group):
    settings = algo(lr=1, max_grad_norm=1, optimiser=torch.optim.SGD)
    run = trainer(SideBySide(one_group=one_group), settings, MLP(share_parameters=False), seeds=(0, 1))
    biases = [actor.body.last.bias for actor in run.policy.actors]

    def per_agent():
        return torch.cat([bias.view(2, -1, 2) for bias in biases], 1)[..., 0]

    run.optimiser.differentiate((per_agent() * torch.tensor([-3, -4])).sum(1))
    run.optimiser.step()
    assert per_agent().tolist() == [pytest.approx(lengths)] * 2
