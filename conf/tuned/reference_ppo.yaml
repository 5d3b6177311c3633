defaults:
  - spread_ppo@_here_
  - _self_

algo: {gamma: 0.8, entropy: 0.03}
