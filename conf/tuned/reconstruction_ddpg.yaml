defaults:
  - referential_ddpg@_here_
