num_envs: 256
frames: 2_500_000
algo: {steps: 25, epochs: 2, minibatches: 4, lr: 4e-3, entropy: 0.03, gamma: 0.85, gae_lambda: 0.8, anneal_frames: 2_500_000}
model: {normalise: true}
eval: {every: 100_000, episodes: 2000}
