"""Users' envs that keep tensors in two places, or that cannot run on the CPU."""

import json
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import marl
from marl.envs.adapters.snapshots import restore, snapshot
from marl.evaluation.examples import examples_of
from marl.runs.folder import RunFolder
from marl.runtime.plain_data import NotRestored
from tests.support.devices import SMALL, assert_same_runs, on_both, placed
from tests.support.probes import Constant

TINY = SMALL | {"algo.steps": 2, "frames": 8}


class Drift(EnvBase):
    """Its position is on the device. Its generator, a clock and the sum of all draws stay on the host."""

    def __init__(self, num_envs, device):
        super().__init__(batch_size=[num_envs], device=device)
        self.observation_spec = Composite(observation=Unbounded((num_envs, 1)), shape=[num_envs])
        self.action_spec = Categorical(2, (num_envs,))
        self.generator, self.x = torch.Generator(), torch.zeros(num_envs, 1, device=device)
        self.t, self.drawn = torch.zeros(num_envs, 1), {"sum": torch.zeros(num_envs, 1)}

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _reset(self, tensordict):
        self.t = torch.zeros(self.t.shape)
        return TensorDict(observation=self.x.clone(), batch_size=self.batch_size)

    def _step(self, tensordict):
        draw = torch.rand(self.t.shape, generator=self.generator)
        self.t, self.drawn["sum"] = self.t + torch.ones_like(draw), self.drawn["sum"] + draw
        self.x = self.drawn["sum"].to(self.device) - tensordict["action"][:, None]
        done = (self.t >= 3).to(self.device)
        return TensorDict(observation=self.x.clone(), reward=-self.x.abs(), done=done, batch_size=self.batch_size)


class NeedsGpu(Constant):
    def step(self, state, actions, rng):
        if rng.device.type == "cpu":
            raise NotImplementedError("no kernel for the CPU")
        return super().step(state, actions, rng)


@on_both
def test_an_env_with_tensors_on_the_host_and_the_device_resumes(brief, device):
    config = TINY | placed(device)
    resumed = marl.resume(brief(Drift, **config), frames=16)
    assert_same_runs(resumed, brief(Drift, **config | {"frames": 16}), device)


@on_both
def test_a_restored_attribute_goes_where_the_new_env_keeps_it(device):
    old, new = Drift(2, "cpu"), Drift(2, device)
    old.rollout(2)
    restore(new, snapshot(old))
    assert new.t.device.type == "cpu" and new.t.tolist() == [[2], [2]]
    assert new.x.device == torch.device(device) and new.x.tolist() == old.x.tolist()


def test_a_generator_of_a_gpu_is_not_restored_on_the_cpu():
    env = Drift(2, "cpu")
    env.generator = None
    state = snapshot(env)
    state["attributes"][1].append(("generator", ("torch generator", ("cuda", torch.zeros(16, dtype=torch.uint8)))))
    with pytest.raises(NotRestored, match="cannot move to another kind of device"):
        restore(env, state)


@on_both
def test_an_env_that_needs_the_device_is_evaluated_there(brief, cli, capsys, device):
    run, kind = brief(NeedsGpu(), **TINY | placed(device)), torch.device(device).type
    summary = run.summary
    assert (summary["status"], summary["eval"]["return"], summary["eval_device"]) == ("finished", 1, device)
    assert summary["eval_device_reason"] == "it fails on the CPU (NotImplementedError: no kernel for the CPU)"
    assert f"The final evaluation runs on {device}" in capsys.readouterr().err

    code, out, err = cli(f"eval {run.dir} --json --trust-code")
    assert (code, json.loads(out)) == (0, summary["eval"]) and f"Device: {kind}" in err
    assert marl.evaluate(marl.load(run, device=kind)) == summary["eval"]
    assert [row["return"] for row in examples_of(RunFolder(run), NeedsGpu(), 0).tables["rounds"]] == [1] * 4

    with pytest.raises(marl.UserError, match=rf'no kernel for the CPU.*marl.load\(run, device="{kind}"\)'):
        marl.evaluate(marl.load(run))
    code, _, err = cli(f"record {run.dir} --trust-code --out recorded")
    assert code and "does not run on the CPU" in err and not Path("recorded").exists()
    assert marl.evaluate(marl.load(run), task=Constant()) == summary["eval"]
