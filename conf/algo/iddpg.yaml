defaults:
  - _self_
  - optional /tuned@_global_: ${task}_ddpg

_target_: marl.algorithms.ddpg.IDDPG
