defaults:
  - referential_ppo@_here_
