defaults:
  - spread_reinforce@_here_
