num_envs: 256
frames: 1_500_000
algo: {steps: 25, epochs: 2, minibatches: 4, lr: 3e-3, entropy: 0.01, gamma: 0.9, anneal_frames: 1_500_000}
eval: {every: 100_000, episodes: 2000}
