defaults:
  - override /model@_global_.model: gru

_target_: marl.games.switch_riddle.SwitchRiddle
