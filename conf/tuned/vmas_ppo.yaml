# Tuned on navigation and balance.
num_envs: 512
frames: 400_000
algo: {steps: 25, minibatches: 8, lr: 2e-3, entropy: 0.003, gamma: 0.97}
model: {normalise: true}
eval: {every: 100_000, episodes: 512}
