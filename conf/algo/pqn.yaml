defaults:
  - _self_
  - optional /tuned@_global_: ${task}_pqn

_target_: marl.methods.pqn.PQN
