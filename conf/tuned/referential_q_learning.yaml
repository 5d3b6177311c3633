num_envs: 512
frames: 600_000
algo:
  steps: 2
  updates: 4
  batch_size: 1024
  buffer_size: 20_000
  lr: 4e-3
  tau: 0.05
  gamma: 1.0
  exploration_frames: 200_000
model: {hidden: [64], embedding: 32}
eval: {every: 50_000, episodes: 4_000}
