# @package _global_
# mpe2's own cooperative communication, through the PettingZoo adapter.
defaults:
  - override /task: pettingzoo
  - override /algo: mappo

task: {env: mpe2.simple_speaker_listener_v4}
frames: 250_000
algo: {lr: 3e-3, anneal_frames: 350_000, entropy: 0.05, gamma: 0.8, gae_lambda: 0.8}
model: {normalise: true}
eval: {every: 250_000, episodes: 1_000}
