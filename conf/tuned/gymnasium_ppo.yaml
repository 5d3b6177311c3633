# Tuned on CartPole-v1.
num_envs: 16
frames: 50_000
algo: {steps: 64, lr: 2e-3, entropy: 0.0, gamma: 0.98}
model: {normalise: true}
eval: {every: 12_500, episodes: 100}
