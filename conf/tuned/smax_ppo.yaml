# For 2s3z. Harder scenarios need more frames, and `anneal_frames` to match.
num_envs: 64
frames: 750_000
algo: {steps: 16, epochs: 2, minibatches: 2, lr: 5e-3, anneal_frames: 850_000, entropy: 0.02}
model: {hidden: [64], normalise: true}
eval: {every: 150_000, episodes: 500}
