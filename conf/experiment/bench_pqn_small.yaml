# @package _global_
# The same with marl's default hidden layers.
defaults:
  - bench_pqn

model: {hidden: [64, 64]}
