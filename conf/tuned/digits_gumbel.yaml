defaults:
  - referential_gumbel@_here_
