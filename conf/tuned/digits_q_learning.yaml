defaults:
  - referential_q_learning@_here_
