# @package _global_
# IPPO on cramped_room's 600 layered inputs: 16 envs x 128 steps, 4 epochs x 4 minibatches, actor and critic of 2 x 64 tanh.
defaults:
  - override /task: overcooked
  - override /algo: ippo

task: {layout: cramped_room, observation: flat}
model: {hidden: [64, 64], activation: tanh, normalise: false}
num_envs: 16
frames: 5_000_000
algo: {steps: 128, epochs: 4, minibatches: 4, lr: 2.5e-4, anneal_frames: null, gamma: 0.99, gae_lambda: 0.95, entropy: 0.01, max_grad_norm: 0.5}
eval: {every: 500_000}
