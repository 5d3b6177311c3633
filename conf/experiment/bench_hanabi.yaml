# @package _global_
# IPPO on full Hanabi: 1,024 envs x 128 steps, 4 epochs x 4 minibatches, actor and critic of 2 x 512 ReLU.
defaults:
  - override /task: hanabi
  - override /algo: ippo

task: {variant: full}
model: {hidden: [512, 512], activation: relu, normalise: false}
num_envs: 1024
frames: 100_000_000
algo: {steps: 128, epochs: 4, minibatches: 4, lr: 5e-4, anneal_frames: null, entropy: 0.01}
eval: {every: 10_000_000}
