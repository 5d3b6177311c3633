# Tuned on CartPole-v1. A frame of a Python env costs more than a gradient step, so each is replayed often.
num_envs: 16
frames: 100_000
algo: {updates: 64, batch_size: 128, warmup_frames: 1_000, anneal_frames: 80_000, tau: 0.005, exploration: 0.15, exploration_frames: 10_000}
model: {hidden: [128, 128], normalise: true}
eval: {every: 5_000, episodes: 20}
