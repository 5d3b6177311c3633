num_envs: 512
frames: 4_000_000
algo: {steps: 5, lr: 5e-3, gamma: 1.0}
model: {hidden: [64], memory_size: 48}
eval: {every: 400_000}
