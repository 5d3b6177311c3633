# @package _global_
# Full Hanabi with two players, by the recipe of Forkel and Foerster 2025 (arXiv:2511.22581): recurrent IPPO with an
# entropy weight of 0.05 and a GAE lambda of 0.9, for 1e10 frames. They report 24.48, and 24.45 in cross-play.
# The batch and the optimiser's keys are those of JaxMARL's Hanabi baselines. The network's sizes are our choice.
defaults:
  - override /task: hanabi
  - override /algo: ippo
  - override /model: lstm

task: {variant: full}
model: {hidden: [512, 512], memory_size: 512}
num_envs: 1024
frames: 10_000_000_000
algo: {steps: 128, epochs: 4, minibatches: 4, lr: 5e-4, anneal_frames: null, max_grad_norm: 0.5, entropy: 0.05, gae_lambda: 0.9}
eval: {every: 20_000_000, episodes: 5_000}
checkpoint: {every: 20_000_000}
