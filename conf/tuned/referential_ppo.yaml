num_envs: 2048
frames: 1_000_000
algo: {steps: 2, epochs: 1, minibatches: 4, lr: 4e-3, entropy: 0.05, gamma: 1.0}
model: {hidden: [64], embedding: 32}
eval: {every: 100_000, episodes: 4000}
