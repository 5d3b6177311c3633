defaults:
  - override /model@_global_.model: gru

_target_: marl.games.task_and_talk.TaskAndTalk
