defaults:
  - spread_ddpg@_here_
  - _self_

algo: {gamma: 0.7}
