defaults:
  - _self_
  - optional /tuned@_global_: ${task}_q_learning

_target_: marl.algorithms.q_learning.QMIX
