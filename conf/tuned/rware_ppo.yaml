# For the tiny warehouse with two robots.
num_envs: 32
frames: 5_000_000
algo: {steps: 250, epochs: 2, minibatches: 4, lr: 2e-3, anneal_frames: 6_000_000, entropy: 0.02, gae_lambda: 0.95}
model: {normalise: true}
eval: {every: 500_000, episodes: 100}
