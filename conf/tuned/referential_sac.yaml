num_envs: 512
frames: 1_000_000
algo:
  steps: 2
  updates: 4
  batch_size: 1024
  buffer_size: 20_000
  lr: 2e-3
  critic_lr: 4e-3
  tau: 0.05
  gamma: 1.0
  alpha: 0.03
  target_entropy: 0.25
model: {hidden: [64], critic_hidden: [128, 64], embedding: 32}
eval: {every: 50_000, episodes: 4_000}
