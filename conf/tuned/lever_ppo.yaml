num_envs: 64
frames: 20_000
algo: {steps: 1, epochs: 2, minibatches: 1, lr: 2e-2, entropy: 0.0}
model: {hidden: [16]}
eval: {every: 10_000, episodes: 1_000}
