# @package _global_
# MAPPO on SMAX's 2s3z: 128 envs x 128 steps, 4 epochs x 4 minibatches, actor and critic with a GRU and a layer of 128.
defaults:
  - override /task: smax
  - override /algo: mappo
  - override /model: gru

task: {scenario: 2s3z}
model: {memory_size: 128, hidden: [128], critic_hidden: null, activation: relu, normalise: false}
num_envs: 128
frames: 10_000_000
algo: {steps: 128, epochs: 4, minibatches: 4, lr: 2e-3, anneal_frames: null, gamma: 0.99, gae_lambda: 0.95, entropy: 0.0, max_grad_norm: 0.25}
eval: {every: 1_000_000}
