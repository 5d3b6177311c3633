task:
  _target_: marl.games.spread.Spread
  max_steps: 3
  continuous_actions: false
  n_agents: 3
  local_ratio: 0.5
algo:
  _target_: marl.algorithms.ppo.MAPPO
  steps: 4
  gamma: 0.9
  lr: 0.003
  critic_lr: null
  max_grad_norm: 1.0
  anneal_frames: null
  optimiser: null
  entropy: 0.01
  positive_signalling: 0.0
  positive_listening: 0.0
  epochs: 1
  minibatches: 1
  clip: 0.2
  gae_lambda: 0.9
  normalise_values: true
model:
  _target_: marl.methods.ic3net.IC3Net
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
  normalise: true
  encoder: null
  network: null
  critic: null
  memory_size: 4
  recurrent: true
  sequence_length: null
  rounds: 1
  bandwidth: null
  vocab_size: null
  drop: 0.0
  gate: learned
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
run_dir: ic3net
progress: false
import_path: []
