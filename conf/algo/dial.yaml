defaults:
  - _self_
  - optional /tuned@_global_: ${task}_dial

_target_: marl.algorithms.dial.DIAL
