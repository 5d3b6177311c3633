# @package _global_
# Self-play on test_time_simple for a CPU: recurrent IPPO with a small GRU, on features in place of the grid.
defaults:
  - override /task: overcooked
  - override /algo: ippo
  - override /model: gru

task: {layout: test_time_simple}
model: {memory_size: 32}
num_envs: 32
frames: 8_000_000
algo: {steps: 200, epochs: 2, minibatches: 4, lr: 2e-3, anneal_frames: 14_000_000, gamma: 0.99, gae_lambda: 0.95, entropy: 0.02}
schedules:
  task:
    shaping_left: {frames: [0, 12_000_000], values: [1, 0]}
eval: {every: 500_000}
