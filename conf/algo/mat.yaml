defaults:
  - _self_
  - optional /tuned@_global_: ${task}_ppo
  - optional /tuned/mat@_global_: ${task}

_target_: marl.methods.mat.MAT
