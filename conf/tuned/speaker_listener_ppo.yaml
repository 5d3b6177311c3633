# With less entropy the speaker often settles on two symbols for the three goals.
num_envs: 256
frames: 2_000_000
algo: {steps: 25, epochs: 2, minibatches: 4, lr: 4e-3, anneal_frames: 2_000_000, entropy: 0.06, gamma: 0.8}
model: {normalise: true}
eval: {every: 200_000, episodes: 6_000}
