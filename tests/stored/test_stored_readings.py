"""Runs whose envs would now be read in another way keep the reading that they were trained with."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import marl
from marl.specs import spaces
from tests.support.shortcuts import assert_identical_runs
from tests.support.stored_runs import store_as_version_1


class Frames(gymnasium.Env):
    observation_space, action_space = Box(0, 255, (2, 8, 8, 3), np.uint8), Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(2, 8, 8, 3), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), True, False, {"is_success": True}

    def action_masks(self):
        return np.array([True, False, False])


def test_a_run_from_before_frames_masks_and_late_success_were_read_goes_on_without_them(brief, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(spaces.Space, "frames", property(lambda _: False, lambda *_: None))
        task = marl.Gymnasium(env=Frames, reader_version=1)
        whole, half = (brief(task, frames=frames, **{"eval.every": 32}) for frames in (64, 32))
    config = half.config
    config["task"] = {key: config["task"][key] for key in ("_target_", "env", "options", "workers")}
    store_as_version_1(half, config)
    assert whole.metrics[0]["train/return"] > 0 and "success" not in whole.summary["eval"]
    assert marl.evaluate(marl.load(half)) == half.summary["eval"]
    assert_identical_runs(whole, marl.resume(half, frames=64))
