defaults:
  - _self_
  - optional /tuned@_global_: ${task}_gumbel

_target_: marl.algorithms.gumbel.Gumbel
