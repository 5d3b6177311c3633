frames: 600_000
algo: {steps: 25, updates: 16, buffer_size: 30_000, lr: 2e-3, tau: 0.05, gamma: 0.9, exploration_frames: 100_000}
model: {normalise: true}
