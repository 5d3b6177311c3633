# Relaxed symbols keep a gradient alive for longer, which separates the last objects that share a message.
num_envs: 512
frames: 1_500_000
algo: {steps: 2, lr: 5e-3, anneal_frames: 2_000_000, straight_through: false}
model: {hidden: [64], embedding: 32}
eval: {every: 100_000, episodes: 4_000}
