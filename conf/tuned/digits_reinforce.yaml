defaults:
  - referential_reinforce@_here_
