num_envs: 256
frames: 1_000_000
algo: {steps: 5, lr: 5e-3}
model: {hidden: [64], memory_size: 48}
eval: {every: 100_000}
