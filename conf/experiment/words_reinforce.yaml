# @package _global_
# The game and networks of bench_words, with a REINFORCE speaker and a supervised listener.
defaults:
  - override /task: referential
  - override /algo: reinforce

task: {n_attributes: 4, n_values: 10, vocab_size: 20, message_length: 4}
model: {speaker: gru, listener: gru, message_size: 64, hidden: [], embedding: 64}
num_envs: 128
frames: 1_000_000
algo: {steps: 2, lr: 3e-3, anneal_frames: 1_000_000, entropy: 0.01, supervised_listener: true}
eval: {every: 100_000, episodes: 4_000}
