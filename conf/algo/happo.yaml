defaults:
  - _self_
  - optional /tuned@_global_: ${task}_ppo
  - optional /tuned/happo@_global_: ${task}

_target_: marl.methods.happo.HAPPO
