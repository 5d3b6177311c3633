# A short horizon lets the critic resolve the last small distances. An actor that learns more slowly than the
# critic keeps the speaker from settling on fewer than three symbols.
num_envs: 64
frames: 550_000
algo:
  steps: 25
  updates: 16
  batch_size: 512
  buffer_size: 30_000
  lr: 1e-3
  critic_lr: 6e-3
  anneal_frames: 550_000
  tau: 0.05
  gamma: 0.6
  exploration: 0.05
  entropy: 0.0
model: {normalise: true}
eval: {every: 50_000, episodes: 6_000}
