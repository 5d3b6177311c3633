# Tuned on navigation and balance.
num_envs: 256
frames: 300_000
algo: {steps: 10, updates: 32, critic_lr: 3e-3, tau: 0.02, gamma: 0.9, exploration: 0.3}
model: {normalise: true}
eval: {every: 100_000, episodes: 512}
