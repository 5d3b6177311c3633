num_envs: 512
frames: 1_500_000
algo: {steps: 2, lr: 1e-2, anneal_frames: 2_000_000, exploration: 0.3}
model: {hidden: [64], embedding: 32}
eval: {every: 100_000, episodes: 4_000}
