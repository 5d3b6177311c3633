task:
  _target_: marl.games.lever.Lever
  n_levers: 10
  odd_payoff: 0.9
  other_play: false
algo:
  _target_: marl.algorithms.ppo.MAPPO
  steps: 4
  gamma: 0.99
  lr: 0.02
  critic_lr: null
  max_grad_norm: 1.0
  anneal_frames: null
  optimiser: null
  entropy: 0.0
  positive_signalling: 0.0
  positive_listening: 0.0
  epochs: 1
  minibatches: 1
  clip: 0.2
  gae_lambda: 0.9
  normalise_values: true
model:
  _target_: marl.nets.models.MLP
  hidden:
  - 4
  critic_hidden: null
  activation: relu
  embedding: 64
  attention_layers: 2
  speaker: mlp
  listener: mlp
  message_size: 64
  share_parameters: true
  agent_id: false
  normalise: false
  encoder: null
  network: null
  critic: null
logger:
  _target_: marl.runs.loggers.Local
seed: 0
seeds: null
stack: null
frames: 32
num_envs: 4
device: cpu
precision: auto
compile: false
guard: strict
eval:
  every: 16
  episodes: 8
  best: null
  allow_seen: null
checkpoint:
  every: null
channel: null
population:
  sizes: {}
  reset: []
  reset_every: null
  imitation_steps: 0
  imitation_examples: null
  imitation_lr: 0.003
  teacher: null
  frozen: []
groups: {}
init_from: null
callbacks: {}
losses: {}
schedules: {}
run_dir: sweep/seed=0
progress: false
import_path: []
