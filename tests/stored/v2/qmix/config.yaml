task:
  _target_: marl.games.speaker_listener.SpeakerListener
  max_steps: 3
  continuous_actions: false
algo:
  _target_: marl.algorithms.q_learning.QMIX
  steps: 4
  gamma: 0.9
  lr: 0.002
  critic_lr: null
  max_grad_norm: 1.0
  anneal_frames: null
  optimiser: null
  updates: 1
  batch_size: 8
  buffer_size: 32
  warmup_frames: 0
  tau: 0.05
  burn_in: null
  exploration: 0.05
  exploration_frames: 100000
  unequal_rewards: false
  mixer_size: 4
  hypernetworks: separate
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
  normalise: true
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
run_dir: qmix
progress: false
import_path: []
