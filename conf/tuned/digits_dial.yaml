defaults:
  - referential_dial@_here_
