"""Time compiled training on Overcooked's coord_ring beside seated pools of 1, 8 and 64 stored partners.

python -m experiments.pool_speed [NUM_ENVS]
"""

import sys
import tempfile
import time
from typing import Any

import marl

ROLLOUTS, WARM_UP = 24, 4


class Clock(marl.Callback):
    """Prints the least CPU time that an iteration took, for each frame."""

    def __init__(self, label: str) -> None:
        self.label, self.times = label, list[float]()

    def on_update(self, training: marl.Training, metrics: Any) -> None:
        self.times.append(time.process_time())

    def on_end(self, training: marl.Training) -> None:
        seconds = min(b - a for a, b in zip(self.times[WARM_UP:], self.times[WARM_UP + 1 :], strict=False))
        print(f"{self.label}: {1e6 * seconds / training.rollout_frames:.2f} microseconds a frame", flush=True)


def train(**keys: Any) -> marl.Run:
    common = {"task.layout": "coord_ring", "eval.episodes": 1, "eval.every": 10**9, "device": "cpu", "progress": False}
    return marl.train("overcooked", **common, **keys)


if __name__ == "__main__":
    num_envs = int(sys.argv[1]) if len(sys.argv) > 1 else 64
    with tempfile.TemporaryDirectory() as out:
        tiny = {"algo": {"steps": 1, "epochs": 1, "minibatches": 1}, "num_envs": 1, "compile": False}
        kept = train(run_dir=f"{out}/kept", frames=64, checkpoint={"keep": 64}, **tiny)
        for size in (1, 8, 64):
            pool = [kept.dir / f"checkpoints/{i + 1}.pt" for i in range(size)]
            timed = {"num_envs": num_envs, "frames": ROLLOUTS * num_envs * 400, "compile": True}
            groups = {"cook": {"policy": pool, "seats": "random"}}
            train(run_dir=f"{out}/{size}", groups=groups, callbacks=[Clock(f"pool of {size}")], **timed)
