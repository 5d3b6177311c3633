# Much entropy keeps the speaker trying new messages until nearly every object has its own.
num_envs: 2048
frames: 1_500_000
algo: {steps: 2, epochs: 1, minibatches: 4, lr: 8e-3, anneal_frames: 2_000_000, entropy: 0.15, gamma: 1.0}
model: {hidden: [64], embedding: 32}
eval: {every: 100_000, episodes: 4_000}
