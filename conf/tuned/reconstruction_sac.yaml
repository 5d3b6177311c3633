defaults:
  - referential_sac@_here_
