# Tuned on Pendulum-v1. As for SAC.
num_envs: 8
frames: 20_000
algo: {updates: 64, batch_size: 128, warmup_frames: 1_000, lr: 2e-3, gamma: 0.98}
eval: {every: 5_000, episodes: 100}
