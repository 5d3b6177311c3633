defaults:
  - _self_
  - optional /tuned@_global_: ${task}_q_learning
  - optional /tuned/qplex@_global_: ${task}

_target_: marl.methods.qplex.QPLEX
