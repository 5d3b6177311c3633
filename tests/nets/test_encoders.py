import dataclasses

import pytest
import torch
from torch import nn
from torchrl.data import Unbounded
from torchrl.envs import InitTracker, TransformedEnv

import marl
from marl.algorithms.ppo import MAPPO
from marl.games.referential import Referential
from marl.nets.encoders import leaf_encoders_for, without_padding
from marl.nets.layers import RNNCell, RunningMoments
from marl.nets.models import GRU, LSTM, MLP
from marl.randomness import Random
from marl.specs.spaces import Space
from tests.support import probes
from tests.support.plain_envs import Line
from tests.support.shortcuts import assert_identical_runs, collect, trainer


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_unrolling_with_a_reset_at_index_3_equals_stepping(cell):
    rng = Random.from_seeds([0, 1])
    memory = RNNCell(rng, 3, 4, cell)
    x, state = rng.normal(1, 5, 1, 3), rng.normal(1, 1, memory.state_size)
    unrolled = memory.unroll(x, state, (torch.arange(5) == 3).view(1, 1, 5, 1, 1))
    for t in range(5):
        state = memory(x[:, :, t], torch.zeros_like(state) if t == 3 else state)
        torch.testing.assert_close(unrolled[:, :, t], state)


def test_the_gru_is_torchs():
    memory, reference = RNNCell(Random.from_seeds([0]), 3, 4, "gru"), nn.GRUCell(3, 4, bias=False)
    # We order the gates new, reset, update.
    reference.weight_ih.data = memory.from_input.weight[0].T.roll(-4, 0)
    reference.weight_hh.data = memory.from_state.weight[0].T.roll(-4, 0)
    x, state = torch.linspace(-1, 1, 6).view(2, 3), torch.linspace(-1, 1, 8).view(2, 4)
    torch.testing.assert_close(memory(x[None], state[None])[0], reference(x, state))


@pytest.mark.parametrize("model", [GRU(sequence_length=4), LSTM(share_parameters=False, agent_id=True), MLP()], ids=str)
def test_learning_recomputes_the_log_probabilities_that_acting_gave(model):
    run = trainer(probes.Walk(), MAPPO(steps=8), model, seeds=(0, 1))
    collect(run)
    sequences = run.learner.sequences(collect(run))
    assert sequences["is_init"].any() and not sequences["is_init"][:, :, 0].all()
    torch.testing.assert_close(
        run.policy.actors[0](sequences).log_prob(sequences), sequences["agent", "action_log_prob"]
    )


def test_memory_is_carried_in_a_bare_torchrl_env_and_cleared_at_its_resets(brief):
    policy = marl.load(brief(Line, model="gru"))
    steps = TransformedEnv(Line(2, limit=3), InitTracker()).rollout(5, policy, break_when_any_done=False)["agent"]
    assert steps["memory"][0].flatten(1).any(1).tolist() == [False, True, True, False, True]
    assert torch.equal(steps["memory"][:, 1:3], steps["memory_after"][:, :2])
    with pytest.raises(marl.UserError, match="InitTracker"):
        Line(2).rollout(2, policy)


def test_a_critics_memory_goes_on_across_batches_and_into_the_next_observation():
    run = trainer(probes.Walk(), MAPPO(steps=4), GRU())
    (encoder,) = run.learner.critic.encoders
    first, second = collect(run), collect(run)
    whole = torch.cat([first, second], 2)
    encoder.remember(whole, None)
    for batch in (first, second):
        run.learner.remember(batch)
    torch.testing.assert_close(encoder(second), encoder(whole)[:, :, 4:])
    goes_on = ~whole["next", "done"][:, :, :-1, 0]
    torch.testing.assert_close(encoder.encode_next(whole)[:, :, :-1][goes_on], encoder(whole)[:, :, 1:][goes_on])


def test_running_moments_equal_those_of_all_the_data_for_each_member():
    data = Random.from_seeds([0, 1]).normal(50, 3) * torch.tensor([1.0, 9.0])[:, None, None] + 100
    moments = RunningMoments(2, 3, torch.device("cpu"))
    for part in data.split(20, 1):
        moments.update(part)
    torch.testing.assert_close(
        (moments.variance, moments.mean), torch.var_mean(data, 1, correction=0), rtol=1e-4, atol=0
    )


class EightOrTwelve(probes.Quiz):
    def observation(self):
        return probes.Unbounded(1)

    def observe(self, state):
        return {"agent": (8.0 + 4 * (torch.arange(len(state["answer"])) % 2)).view(-1, 1, 1)}


@pytest.mark.parametrize("algo", ["mappo", "maddpg"])
def test_the_normaliser_is_saved_with_the_policy(brief, algo):
    policy = marl.load(brief(EightOrTwelve(), algo, model={"normalise": True}))
    assert policy.actors[0].encoder.senses[0](torch.tensor([[[14.0]]])).item() == pytest.approx(2)


def test_the_listeners_scores_move_with_the_candidates():
    run = trainer(Referential(), MAPPO(steps=2))
    batch, key, order = collect(run), ("listener", "observation", "candidates"), [3, 0, 4, 1, 2]
    scores = run.policy.actors[1](batch).heads[0].scores
    batch[key] = batch[key][..., order, :]
    torch.testing.assert_close(run.policy.actors[1](batch).heads[0].scores, scores[..., order])


def test_a_set_ignores_order_and_padding():
    run = trainer(probes.Crowd(), MAPPO())
    (sense,), seen = run.policy.actors[0].encoder.senses, collect(run)["agent", "observation"]
    rows, present, order = seen["entities"], seen["entities_mask"], [2, 0, 3, 1]
    scrambled = torch.where(present[..., None], rows, 99)[..., order, :]
    torch.testing.assert_close(sense(scrambled, present[..., order]), sense(rows, present))


def test_a_large_image_gets_the_nature_cnn(brief):
    sense = marl.load(brief(probes.Picture(size=84))).actors[0].encoder.senses[0]
    assert sense.convolutions.n_features() == 7 * 7 * 64


class Squares(nn.Module):
    def __init__(self, shape, width: int = 4):
        super().__init__()
        self.layer = nn.Linear(shape[0], width)

    def forward(self, x):
        return self.layer(x).square()


class ForDicts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(5)

    def forward(self, x):
        return self.layer(torch.cat([x["bit"][:, None].float(), x["deep"]["sign"]], 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "encoder", "size"),
    [(probes.Walk(), {"_target_": f"{__name__}.Squares", "width": 6}, 6), (probes.Nested(), ForDicts, 5)],
)
def test_a_users_encoder_is_sized_stacked_trained_and_resumed(brief, task, encoder, size):
    config = {"model": {"encoder": encoder, "share_parameters": False}, "seeds": [0, 1]}
    short = brief(task, "maddpg", **config)
    before = marl.load(short[1], "last").actors[0].encoder.senses[0].module
    resumed = marl.resume(short[0].dir.parent, frames=128)
    after = marl.load(short[1], "last").actors[0].encoder.senses[0].module
    assert after.n_features() == size and not torch.equal(before.tensor_0, after.tensor_0)
    assert_identical_runs(resumed[1], brief(task, "maddpg", frames=128, **config)[1])


def test_a_users_encoder_gets_normalised_observations(brief):
    policy = marl.load(brief(EightOrTwelve(), model={"normalise": True, "encoder": nn.Identity}))
    assert policy.actors[0].encoder.senses[0](torch.tensor([[[14.0]]])).item() == pytest.approx(2)


def test_an_encoder_that_acts_differently_while_learning_is_refused(brief):
    with pytest.raises(marl.UserError, match="Dropout"):
        brief(probes.Walk(), model={"encoder": lambda: nn.Sequential(nn.LazyLinear(3), nn.Dropout())})


def test_padding_takes_no_part_in_a_sets_statistics():
    rows, present = torch.tensor([[[0.0], [2.0], [4.0]]]), torch.tensor([[False, True, True]])
    assert without_padding(rows, present).flatten().tolist() == [2, 2, 4]


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_frames_of_a_stack_are_further_channels(channels_last):
    def encode(pixels):
        space = Space.from_spec(Unbounded(pixels.shape[2:]), ("a", "observation"), ("a", "observation"), 0)
        (encoder,) = leaf_encoders_for(Random.from_seeds([0]), [space], MLP())
        return encoder(pixels)

    frames = Random.from_seeds([1]).uniform(5, 2, 3, 8, 9)
    torch.testing.assert_close(encode(frames.movedim(3, -1) if channels_last else frames), encode(frames.flatten(2, 3)))


def test_a_checkpoint_from_before_stacks_had_a_cnn_keeps_its_flat_vector():
    stored = dataclasses.asdict(Space.from_spec(Unbounded((2, 8, 8, 3)), ("a", "observation"), ("a", "observation"), 0))
    del stored["frames"]
    assert leaf_encoders_for(Random.from_seeds([0]), [Space(**stored)], MLP())[0].label == "vector"
