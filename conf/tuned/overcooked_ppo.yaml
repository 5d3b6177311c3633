num_envs: 128
frames: 3_000_000
algo: {steps: 32, epochs: 2, minibatches: 4, lr: 2e-3, anneal_frames: 3_000_000, gamma: 0.98}
