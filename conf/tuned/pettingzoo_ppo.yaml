# Python envs step slowly, so evaluation is kept small.
frames: 300_000
algo: {steps: 25}
eval: {every: 100_000, episodes: 256}
