# @package _global_
# Gessler et al. 2025, self-play on test_time_simple: recurrent IPPO with a CNN for 30M frames. It is sized for a GPU.
# Their actor and critic share the CNN and the GRU; here each has its own.
defaults:
  - override /task: overcooked
  - override /algo: ippo
  - override /model: gru

task: {layout: test_time_simple, observation: grid}
model:
  encoder: {_target_: marl.methods.overcooked_cnn.OvercookedCNN}
  memory_size: 128
  hidden: [128]
num_envs: 256
frames: 30_000_000
algo: {steps: 256, epochs: 4, minibatches: 64, lr: 2.5e-4, anneal_frames: null, gamma: 0.99, gae_lambda: 0.95, entropy: 0.01, max_grad_norm: 0.25}
schedules:
  task:
    shaping_left: {frames: [0, 15_000_000], values: [1, 0]}
  algo:
    lr: {frames: [0, 1_500_000, 30_000_000], values: [5e-6, '${algo.lr}', 0], shape: cosine}
eval: {every: 1_000_000, episodes: 500}
