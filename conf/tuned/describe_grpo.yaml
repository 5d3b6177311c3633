# For a language model as the speaker. Small networks need more envs and frames.
num_envs: 64
frames: 5_120
algo: {samples: 16, lr: 2e-3}
eval: {every: 2_560, episodes: 1_000}
