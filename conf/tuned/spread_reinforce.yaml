num_envs: 128
frames: 4_000_000
algo: {steps: 25, lr: 5e-3, anneal_frames: 5_000_000, gamma: 0.85, entropy: 0.03}
model: {normalise: true}
eval: {every: 400_000}
