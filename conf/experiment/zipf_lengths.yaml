# @package _global_
# 100 meanings with frequency 1 / rank and a vocabulary of 10, one of which ends a message.
defaults:
  - override /task: reconstruction
  - override /algo: reinforce

task: {n_attributes: 1, n_values: 100, zipf: 1.0, vocab_size: 10, message_length: 6, variable_length: true, length_cost: 0.02}
model: {hidden: [128]}
num_envs: 1024
frames: 4_000_000
algo: {steps: 2, lr: 1e-2, anneal_frames: 4_000_000, entropy: 0.02, gamma: 1.0, supervised_listener: true}
eval: {every: 500_000, episodes: 10_000}
