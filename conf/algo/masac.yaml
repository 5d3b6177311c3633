defaults:
  - _self_
  - optional /tuned@_global_: ${task}_sac

_target_: marl.algorithms.sac.MASAC
