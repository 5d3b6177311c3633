# @package _global_
# Singh et al. 2019, the easy traffic junction: cars that cannot talk, each trained on its own return.
# The settings are those of the authors' code, with one of its 16 processes and a fifth of its updates.
defaults:
  - override /task: traffic_junction
  - override /algo: reinforce
  - override /model: gru

seeds: [0, 1, 2, 3, 4]
num_envs: 25
frames: 2_000_000
algo:
  steps: 20
  gamma: 1
  # The authors have no bonus. Without one, most seeds stop exploring within these small batches, and stall.
  entropy: 0.15
  baseline: critic
  lr: 1e-3
  max_grad_norm: 1e6  # They do not clip.
  optimiser: {_target_: torch.optim.RMSprop, alpha: 0.97, eps: 1e-6}
model: {memory_size: 128, hidden: [], critic_hidden: [64, 64], sequence_length: 10}
schedules:
  task:
    arrival_rate: {frames: [250_000, 1_250_000], values: [0.1, 0.3]}
eval: {every: 200_000, episodes: 2_000}
