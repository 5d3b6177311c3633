# @package _global_
# The networks and batches of JaxMARL's PQN-VDN on simple_spread.
defaults:
  - override /task: spread
  - override /algo: pqn

num_envs: 256
algo: {steps: 16, epochs: 4, minibatches: 16, lr: 5e-4, anneal_frames: null, gamma: 0.9, td_lambda: 0.3, max_grad_norm: 1.0, exploration: 0.1, exploration_frames: 1_000_000}
model: {hidden: [256, 256], activation: relu, agent_id: true, normalise: false}
