defaults:
  - spread_sac@_here_
