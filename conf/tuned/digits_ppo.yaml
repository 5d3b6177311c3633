defaults:
  - referential_ppo@_here_
  - _self_

frames: 2_000_000
algo: {lr: 6e-3, entropy: 0.1}
