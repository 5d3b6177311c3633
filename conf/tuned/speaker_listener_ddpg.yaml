num_envs: 64
frames: 500_000
algo: {steps: 25, updates: 16, batch_size: 512, buffer_size: 100_000, lr: 3e-3, tau: 0.02, gamma: 0.9, anneal_frames: 500_000}
eval: {every: 25_000, episodes: 2000}
