# @package _global_
# IPPO on spread: 256 envs x 100 steps, 4 epochs x 4 minibatches, actor and critic of 2 x 64 tanh.
defaults:
  - override /task: spread
  - override /algo: ippo

model: {hidden: [64, 64], activation: tanh, normalise: false}
num_envs: 256
frames: 10_000_000
algo: {steps: 100, epochs: 4, minibatches: 4, lr: 1e-3}
eval: {every: 1_000_000}
