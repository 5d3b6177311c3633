"""Fictitious co-play (Strouse et al. 2021) against self-play, beside held-out partners on Overcooked's coord_ring.

python -m experiments.fictitious_co_play runs/co_play

Self-play seeds 0 to 9 give the pool, and the first five of them stand for self-play. Seeds 10 to 17 are the held-out
partners. The keys were chosen on seeds from 100. Starts are fixed, so greedy cooks need one episode with each partner.

The learners come to rely on a partner who can cook: two of them together serve nothing. If they sample their actions,
they score 200 (182 to 218) with the held-out partners, and self-play 69 (-16 to 153).
"""

import statistics
import sys
from pathlib import Path

import marl
from marl.report.statistics import mean
from marl.report.tables import interval

COMMON = {"task.layout": "coord_ring", "eval.every": 500_000, "progress": False}
SELF_PLAY = {"frames": 1_500_000, "checkpoint.keep": 5, "algo.entropy": 0.05, "eval.episodes": 1}
CO_PLAY = {"frames": 4_000_000, "num_envs": 40, "groups.cook.seats": "random", "eval.episodes": 140}
CO_PLAY |= {"algo": {"entropy": 0.02, "gamma": 0.99, "minibatches": 16, "anneal_frames": 4_000_000}}


def with_strangers(run: marl.Run, strangers: list[marl.Run], sample: bool) -> float:
    """Return the mean over both seats and all strangers. A pool gives each of them the same number of episodes."""
    policy, episodes = marl.load(run), len(strangers) * (8 if sample else 1)
    seats = ({f"cook/{seat}": strangers} for seat in (0, 1))
    return statistics.fmean(marl.evaluate(policy, episodes, sample=sample, partners=own)["return"] for own in seats)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    alone = marl.train("overcooked", seeds=list(range(18)), run_dir=out / "self_play", **COMMON, **SELF_PLAY)
    pool = {"groups.cook.policy": out / "self_play/seed_?/checkpoints/*.pt"}
    pooled = marl.train("overcooked", seeds=list(range(20, 25)), run_dir=out / "co_play", **COMMON, **CO_PLAY, **pool)
    for name, runs in (("self-play", alone[:5]), ("fictitious co-play", pooled)):
        print(f"{name} with its training partners: {interval(*mean([run.summary['eval']['return'] for run in runs]))}")
        for sample in (False, True):
            scores = [with_strangers(run, alone[10:], sample) for run in runs]
            print(f"  with held-out partners, sample={sample}: {interval(*mean(scores))}, from {scores}", flush=True)
