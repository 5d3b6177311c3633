defaults:
  - _self_
  - optional /tuned@_global_: ${task}_ppo

_target_: marl.algorithms.ppo.IPPO
