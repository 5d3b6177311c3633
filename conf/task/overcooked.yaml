defaults:
  - /tuned/task@_global_: overcooked

_target_: marl.games.overcooked.Overcooked
