defaults:
  - task_and_talk_reinforce@_here_
  - _self_

frames: 1_500_000
algo: {epochs: 2, minibatches: 2, entropy: 0.05}
