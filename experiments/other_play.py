"""Cross-play in small Hanabi after self-play and after other-play (Hu et al. 2020).

python -m experiments.other_play runs/other_play

Other-play can only remove conventions that depend on the colours' names. So the keys, chosen on seeds from 100, are
ones with which self-play forms such conventions: a short run with little entropy. Better policies did not have them:
self-play's best with IPPO's defaults (3.8) and with PQN after 4,000,000 frames (5.5) score the same with the colours
renamed. Cross-play on those tuning seeds, without and with other-play, was 2.37 and 2.44 for IPPO (4 seeds), and 5.14
and 4.75 for PQN (3 seeds). With these keys it was 1.72 and 1.92 (3 seeds), a gain that the seeds below do not repeat.
"""

import sys
from pathlib import Path

import numpy as np

import marl
from marl.report.statistics import mean
from marl.report.tables import interval

KEYS = {"seeds": list(range(10)), "frames": 700_000, "eval.episodes": 300, "progress": False}
KEYS |= {"algo.entropy": 0.03, "algo.gae_lambda": 0.5, "algo.lr": 3e-3, "algo.anneal_frames": None}
KEYS |= {"algo.epochs": 1, "algo.minibatches": 8}

if __name__ == "__main__":
    for name, other_play in (("self-play", False), ("other-play", True)):
        runs = marl.train("hanabi", "ippo", run_dir=Path(sys.argv[1], name), **KEYS, **{"task.other_play": other_play})
        scores = marl.crossplay(*runs)["return"]
        matrix = np.array(scores["matrix"])
        pairs = (matrix + matrix.T).diagonal(1)[::2] / 2
        print(f"{name}: with itself {interval(*mean(matrix.diagonal()))}")
        print(f"  cross-play {scores['cross_play']:.3f}; of disjoint pairs {interval(*mean(pairs))}", flush=True)
