num_envs: 512
frames: 1_500_000
algo: {lr: 1e-2, anneal_frames: 2_000_000, entropy: 0.03, samples: 4, scale_advantages: false}
model: {hidden: [64], embedding: 32}
eval: {every: 100_000, episodes: 4_000}
