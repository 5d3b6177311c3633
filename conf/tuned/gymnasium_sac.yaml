# Tuned on Pendulum-v1. A frame of a Python env costs more than a gradient step, so each is replayed often.
num_envs: 8
frames: 20_000
algo: {updates: 64, batch_size: 128, warmup_frames: 1_000, lr: 2e-3, gamma: 0.98}
eval: {every: 5_000, episodes: 100}
