defaults:
  - _self_
  - optional /tuned@_global_: ${task}_ppo
  - /tuned/rate@_global_: transformer
  - optional /tuned/mat@_global_: ${task}

_target_: marl.methods.mat.MAT
