num_envs: 256
frames: 2_000_000
algo: {steps: 25, epochs: 2, minibatches: 8, lr: 2e-3, gamma: 0.9, exploration_frames: 400_000}
model: {normalise: true}
eval: {every: 200_000}
