frames: 400_000
algo: {steps: 25, updates: 16, buffer_size: 30_000, critic_lr: 6e-3, tau: 0.05, gamma: 0.7, alpha: 0.01, target_entropy: 0.4}
model: {normalise: true}
