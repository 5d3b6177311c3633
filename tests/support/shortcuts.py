import torch

from marl.config.schema import EvalConfig, RunConfig
from marl.nets.models import MLP
from marl.runs.folder import RunFolder
from marl.training.execution import Execution
from marl.training.loop import Trainer

ALGORITHMS = ["mappo", "ippo", "maddpg", "iddpg", "masac", "isac", "iql", "vdn", "qmix", "reinforce"]
SHIPPED = ["happo", "mat", "pqn", "qplex"]
THROUGH_MESSAGES = ["gumbel", "dial"]
Q_LEARNING = ["iql", "vdn", "qmix"]


def trainer(task, algo, model=None, seeds=(0,), num_envs=8, device="cpu", execution=None, **config):
    config = RunConfig(
        task=task, algo=algo, model=model or MLP(), num_envs=num_envs, eval=EvalConfig(episodes=256), **config
    )
    config.seeds = seeds
    run = Trainer(list(config.members().values()), torch.device(device), execution or Execution())
    run.updater = updater = run.updaters[0]
    run.learner, run.optimiser = updater.learner, updater.optimiser

    def update(batch, rng):
        updater.begin(rng, run.frames)
        return table.columns() if (table := updater.update(batch)) else {}

    run.update = update
    return run


def collect(trainer):
    return trainer.rollout.collect(trainer.rng.fork("test")).clone()


def minibatch(trainer):
    """One rollout as an off-policy learner would sample it."""
    sequences = trainer.learner.sequences(collect(trainer))
    return sequences.set("noise_key", torch.zeros(sequences.batch_size, dtype=torch.int64))


@torch.no_grad()
def always_output(perceptron, values):
    perceptron.last.weight.zero_()
    perceptron.last.bias.copy_(torch.as_tensor(values))


def leaves(state, prefix=""):
    if isinstance(state, dict | list | tuple):
        for key, value in state.items() if isinstance(state, dict) else enumerate(state):
            yield from leaves(value, f"{prefix}/{key}")
    else:
        yield prefix, state


def assert_identical_runs(first, second):
    assert first.metrics == second.metrics
    assert first.summary["eval"] == second.summary["eval"]
    for name in ("best", "last"):
        ours, theirs = (dict(leaves(RunFolder(run).load(name))) for run in (first, second))
        assert ours.keys() == theirs.keys()
        for key, value in ours.items():
            assert torch.equal(value, theirs[key]) if isinstance(value, torch.Tensor) else value == theirs[key], key
