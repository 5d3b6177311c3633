# A frame of a Python env costs more than a gradient step, so each is replayed often.
num_envs: 16
frames: 100_000
algo: {updates: 32, batch_size: 128, gamma: 0.95, exploration_frames: 20_000}
model: {normalise: true}
eval: {every: 20_000, episodes: 128}
