defaults:
  - spread_q_learning@_here_
