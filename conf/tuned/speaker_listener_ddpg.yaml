num_envs: 64
frames: 500_000
algo: {steps: 25, updates: 16, batch_size: 512, buffer_size: 30_000, lr: 2e-3, critic_lr: 5e-3, tau: 0.05, gamma: 0.85, exploration: 0.05, entropy: 0.0, anneal_frames: 500_000}
model: {normalise: true}
eval: {every: 25_000, episodes: 2000}
