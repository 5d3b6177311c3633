defaults:
  - _self_
  - optional /tuned@_global_: ${task}_reinforce

_target_: marl.algorithms.reinforce.Reinforce
