# @package _global_
# Das et al. 2019, the easy traffic junction: cars that see the cells around them, and cannot talk.
defaults:
  - override /task: traffic_junction
  - override /model: gru

task: {vision: 1}
seeds: [0, 1, 2, 3, 4]
