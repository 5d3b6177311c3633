import pytest

import marl
from marl.kernels.toolchain import missing_compiler
from tests.support.devices import GAMES, first, job
from tests.support.shortcuts import assert_identical_runs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(missing_compiler()), reason="needs a C++ compiler")]
SMALL = {"model.hidden": [12], "model.activation": "tanh", "algo.steps": 2, "num_envs": 16}


def test_machine_code_gives_the_eager_result_resumes_exactly_and_serves_a_sweep(brief, monkeypatch):
    eager, whole = (brief(frames=128, compile=x, **SMALL) for x in (False, True))
    for ours, theirs in zip(whole.metrics, eager.metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-6)
    monkeypatch.setattr("marl.kernels.toolchain.subprocess", None)  # Nothing more is built.
    assert_identical_runs(whole, marl.resume(brief(frames=64, compile=True, **SMALL), frames=128))
    swept = SMALL | {"algo.entropy": 0.2, "algo.gamma": 0.5, "algo.clip": 0.01, "algo.lr": 0.02, "seed": 3}
    eager, other = (brief(compile=x, **swept) for x in (False, True))
    assert other.metrics[-2] == pytest.approx(eager.metrics[-2], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", GAMES)
def test_every_job_compiles_and_gives_the_eager_result(brief, name, monkeypatch):
    monkeypatch.setattr("marl.launch.execution.STEPS_THAT_PAY", 0)
    config, frames = job(name)
    compiled, eager = (first(brief(**config, frames=2 * frames, compile=x)) for x in ("auto", False))
    assert compiled.summary["compile"]
    assert list(compiled.summary["eager_parts"]) == ["rollout"] * (name == "pointing")
    assert compiled.metrics[-2] == pytest.approx(eager.metrics[-2], rel=1e-2, abs=1e-4)
