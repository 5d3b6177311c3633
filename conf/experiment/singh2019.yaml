# @package _global_
# Singh et al. 2019, the easy traffic junction: IC3Net, whose gate the authors keep open in this game.
defaults:
  - singh2019_silent
  - override /model: ic3net

model: {gate: open}
