"""The continuous and the vector-quantised channel, and a user's own."""

import math
from pathlib import Path

import pytest
import torch
from torchrl.data import Categorical

import marl
from marl.games.referential import Referential
from marl.methods.continuous_channel import ContinuousChannel
from marl.methods.vector_quantised import VQSpeaker
from marl.nets.distributions import SquashedGaussian
from marl.randomness import Random
from marl.runs.trust import outside_code
from tests.support.shortcuts import assert_identical_runs, collect, trainer

CHANNELS = {"continuous": {"task.channel": "continuous", "task.noise": 0.1}, "vq": {"model.speaker": "vq"}}
IMITATING = {"reset": ["speaker"], "reset_every": 32, "imitation_steps": 1}
each_channel = pytest.mark.parametrize("keys", CHANNELS.values(), ids=CHANNELS)


def test_continuous_noise_has_the_deviation_asked_for_and_keeps_to_the_bounds():
    channel, rng = ContinuousChannel(noise=0.1), Random.from_seeds(range(500))
    heard = channel.transmit(torch.full((500, 2, 16), 0.25), rng)
    assert (heard.mean(), heard.std()) == (pytest.approx(0.25, abs=0.005), pytest.approx(0.1, rel=0.03))
    assert channel.transmit(torch.ones(500, 2, 16), rng).max() == 1


def test_a_recorded_continuous_message_has_the_gradient_of_its_sample():
    space = marl.make_env(Referential(channel="continuous")).contract.groups[0].actions[0].space
    raw, noise = torch.randn(3, 64, requires_grad=True), torch.rand(3, 32).clamp(0.05, 0.95)
    head = SquashedGaussian(space, raw / 4)
    sample = head.sample(noise, None)
    again = head.straight_through(sample.detach())
    assert again.equal(sample.flatten(1))
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), raw, retain_graph=True) for x in (again, sample)))


def test_the_quantiser_says_the_nearest_code_and_pays_for_the_distance():
    speaker = VQSpeaker(Categorical(3, (2,)), code_size=2, commitment=0.25, weight=1)
    speaker.codebook.data = torch.tensor([[1.0, 0], [0, 1], [-1, 0]])
    context = torch.tensor([[-9.0, 0, 3, 4]], requires_grad=True)
    symbol, _, loss = speaker(context, None, 1)
    # The unit vector (0.6, 0.8) is 0.6^2 + 0.2^2 = 0.4 from (0, 1).
    assert symbol.tolist() == [[0, 1, 0]] and loss.item() == pytest.approx(1.25 * 0.4)
    to_vector, to_codes = torch.autograd.grad(loss.sum(), [context, speaker.codebook])
    torch.testing.assert_close(to_codes, torch.tensor([[0, 0], [-1.2, 0], [0, 0]]))
    torch.testing.assert_close(to_vector, 0.25 * torch.tensor([[0, 0, 0.96, -0.72]]) / 5)


@each_channel
def test_a_pair_learns_through_the_channel_and_needs_its_messages(keys):
    options = {"frames": 40_000, "num_envs": 256, "eval.episodes": 500, "progress": False}
    policy = marl.load(marl.train("referential", "gumbel", **options, **keys))
    assert marl.evaluate(policy)["success"] > 0.7 and marl.evaluate(policy, intervene="shuffle")["success"] < 0.3
    things = [(0, 0, 0), (1, 2, 3), (3, 1, 2)]
    assert marl.listen(policy, marl.speak(policy, things), things).tolist() == [0, 1, 2]


@pytest.mark.slow
@each_channel
def test_stacked_seeds_resume_exactly(brief, keys):
    options = keys | {"seeds": [0, 1], "task.distractors": "batch", "population.sizes.speaker": 2}
    whole, half = (brief(algo="gumbel", frames=frames, **options) for frames in (128, 64))
    assert_identical_runs(whole[1], marl.resume(half[0].dir.parent, frames=128)[1])


@pytest.mark.slow
@each_channel
def test_the_commands_take_such_a_run(brief, cli, keys):
    task = "reconstruction" if "model.speaker" in keys else "referential"
    run, overrides = brief(task, "gumbel", **keys).dir, " ".join(f"{key}={x}" for key, x in keys.items())
    for line in (f"check task={task} algo=gumbel {overrides}", f"record {run} --episodes 2", f"export {run} --out x"):
        assert cli(line)[0] == 0, line
    code, out, err = cli(f"language {run}")
    assert (code == 0 and "topsim" in out) if "model.speaker" in keys else "need discrete symbols" in err


@pytest.mark.parametrize("algo", ["mappo", "maddpg"])
def test_rewards_train_a_continuous_speaker_too(brief, algo):
    run = brief(
        algo=algo, **CHANNELS["continuous"], schedules={"task.noise": marl.Schedule(frames=[0, 64], values=[0.5, 0.1])}
    )
    assert marl.speak(marl.load(run), [(0, 0, 0)]).shape == (1, 2, 16)


@each_channel
def test_a_run_on_a_shipped_channel_names_no_outside_code(brief, keys):
    assert not outside_code(brief(algo="gumbel", **keys).config)


def test_a_listener_trains_beside_a_random_continuous_speaker(brief):
    run = brief(algo="gumbel", **CHANNELS["continuous"], **{"groups.speaker.policy": "random"})
    assert run.metrics[0]["update/loss_answer"] == pytest.approx(math.log(5), abs=0.1)


class Lossy(marl.Channel):
    kept: int = 1

    def transmit(self, message, rng):
        return message * (torch.arange(self.message_length) < self.kept)


def test_gumbel_hears_what_a_users_channel_delivered():
    run = trainer(Referential(channel=Lossy), marl.Gumbel(steps=2))
    learner, batch = run.updaters[0].learner, collect(run)
    assert batch["speaker", "action"][..., 1].any() and not batch["listener", "observation", "message"][..., 1].any()
    (minibatch,) = learner.minibatches(batch, Random.from_seeds([0]))
    loss, listener = learner.loss(minibatch)["loss_answer"], run.policy.actors[1]
    log_prob, known = listener(batch).answer_log_prob(listener.group, batch)
    assert learner.needs_actions and loss.item() == pytest.approx(-log_prob[known].mean().item())
    assert all(x.any() for x in torch.autograd.grad(loss, list(run.policy.actors[0].parameters())))


@pytest.mark.slow
def test_a_channel_in_a_file_has_keys_of_its_own(cli):
    Path("lossy.py").write_text(f"from {__name__} import Lossy as Base\n\n\nclass Lossy(Base):\n    pass\n")
    tiny = "algo=gumbel task.channel._target_=lossy.Lossy frames=8 num_envs=4 eval.episodes=4 run_dir=run"
    assert "Set task.noise instead" in cli(f"train {tiny} task.channel.noise=0.1")[2]
    assert cli(f"train {tiny} task.channel.kept=0")[0] == 0
    assert cli("record run --episodes 2 --trust-code")[0] == 0
    assert not marl.load_recording("run/recording")["listener", "observation", "message"].any()
    assert cli("check algo=gumbel task.channel=lossy.py:Lossy")[0] == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model.speaker": "vq"}, "Use algo=gumbel"),
        ({"algo": "gumbel", "model.speaker": "vq", "population": IMITATING}, "does not quantise"),
        ({"task.channel": "vq"}, "is model.speaker=vq"),
        ({"task.channel": "continuous", "task.variable_length": True}, "no symbol to end it"),
        ({"task.channel": "continuous", "algo.positive_listening": 0.1}, "hears a discrete channel"),
        ({"task.channel": "continuous", "model.speaker": "gru"}, "model.speaker"),
    ],
)
def test_what_does_not_fit_a_channel_is_refused(brief, config, message):
    with pytest.raises(marl.UserError, match=message):
        brief(**config)
