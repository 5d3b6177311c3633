# For the five classic layouts. With rollouts much shorter than an episode, or less entropy, cooks never learn to serve.
num_envs: 16
frames: 3_000_000
algo: {steps: 400, epochs: 2, minibatches: 8, lr: 2e-3, anneal_frames: 3_000_000, gamma: 0.98, entropy: 0.1}
