defaults:
  - _self_
  - optional /tuned@_global_: ${task}_grpo

_target_: marl.methods.grpo.GRPO
