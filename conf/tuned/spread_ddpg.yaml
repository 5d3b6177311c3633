frames: 400_000
algo: {steps: 25, updates: 16, buffer_size: 30_000, critic_lr: 4e-3, tau: 0.05, gamma: 0.8, entropy: 0.0}
model: {normalise: true}
