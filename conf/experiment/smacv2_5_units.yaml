# @package _global_
# Rutherford et al. 2024: recurrent MAPPO on smacv2_5_units, with the budget, batches and widths of JaxMARL's baseline.
defaults:
  - override /task: smax
  - override /algo: mappo
  - override /model: gru

task: {scenario: smacv2_5_units}
model: {memory_size: 128, hidden: [128], normalise: true}
num_envs: 128
frames: 10_000_000
algo: {steps: 128, epochs: 4, minibatches: 4, lr: 2e-3, anneal_frames: 10_000_000, gae_lambda: 0.95, entropy: 0.0, max_grad_norm: 0.25}
eval: {every: 500_000}
