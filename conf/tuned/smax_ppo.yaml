# For 2s3z. Harder scenarios need more frames, and `anneal_frames` to match.
num_envs: 64
frames: 500_000
algo: {steps: 16, epochs: 2, minibatches: 2, lr: 3e-3, anneal_frames: 600_000, entropy: 0.005}
model: {hidden: [64], normalise: true}
eval: {every: 100_000}
