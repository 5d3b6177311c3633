# @package _global_
# HAPPO, MAT and PQN beside MAPPO, each with its defaults.
seeds: [0, 1, 2, 3, 4]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task: spread,foraging
      algo: mappo,happo,mat,pqn
