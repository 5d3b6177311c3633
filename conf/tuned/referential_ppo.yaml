num_envs: 2048
frames: 1_500_000
algo: {steps: 2, epochs: 2, minibatches: 4, lr: 2e-3, entropy: 0.03, gamma: 1.0}
eval: {every: 100_000, episodes: 4000}
