import subprocess
import sys

import pytest

import marl
from marl.training.loop import Trainer
from tests.support.probes import Walk
from tests.support.shortcuts import ALGORITHMS, assert_identical_runs


@pytest.mark.parametrize("algo", ["mappo", "maddpg"])
@pytest.mark.slow
def test_four_updates_equal_two_a_new_process_and_two_more(brief, algo):
    half = brief("speaker_listener", algo)
    subprocess.run([sys.executable, "-m", "marl", "resume", half.dir, "frames=128"], check=True)
    assert_identical_runs(half, brief("speaker_listener", algo, frames=128))


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("model", ["mlp", "lstm"])
@pytest.mark.sampled(every=5)
def test_a_stack_resumes_exactly(brief, algo, model):
    config = {"model": model, "model.normalise": True, "seeds": [0, 1], "eval.every": 64, "algo.anneal_frames": 128}
    resumed = marl.resume(brief(Walk(), algo, frames=96, **config)[0].dir.parent, frames=160)
    for ours, whole in zip(resumed, brief(Walk(), algo, frames=160, **config), strict=True):
        assert_identical_runs(ours, whole)


@pytest.mark.slow
@pytest.mark.parametrize("iterations", [0, 1, 3])
def test_an_interrupted_run_loses_no_row_and_doubles_none(brief, monkeypatch, capsys, iterations):
    config = {"frames": 160, "eval.every": 32, "checkpoint.every": 64}
    iterate = Trainer.iterate

    def interrupted(self):
        if self.frames == 32 * iterations:
            raise KeyboardInterrupt
        return iterate(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "iterate", interrupted)
        brief(Walk(), run_dir="cut", **config)
    assert marl.Run("cut").summary["status"] == "interrupted" and "marl resume cut" in capsys.readouterr().err
    assert_identical_runs(marl.resume("cut"), brief(Walk(), **config))


def test_resuming_a_finished_run_changes_nothing(brief):
    run = brief()
    before = run.summary
    assert marl.resume(run).summary == before


@pytest.mark.parametrize(("change", "message"), [({"frames": 10}, "already has 64"), ({"seed": 1}, "cannot change")])
def test_a_change_that_would_make_another_run_is_refused(brief, change, message):
    with pytest.raises(marl.UserError, match=message):
        marl.resume(brief(), **change)
