# @package _global_
# Hydra's settings for `marl train`, below those of any primary config.
defaults:
  - _self_
  # A sweep fills these in: our defaults for its launcher and its sweeper, which an experiment can override.
  - /hydra/launcher_preset: null
  - /hydra/sweeper_preset: null
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

# A run folder is marl's to write, so Hydra adds nothing to it.
hydra:
  run:
    dir: .
  sweep:
    dir: runs/${now:%Y%m%d-%H%M%S}-sweep  # Unless run_dir is set.
    subdir: JOB  # marl names each job's folder.
  help:
    header: |
      usage: marl train [KEY=VALUE ...] [-m] [--cfg job]

      Train on a task, for example: marl train task=digits algo=maddpg seed=1 frames=1e6 run_dir=DIR
      With -m, sweep over comma-separated values. `marl list` describes the choices.
    footer: |
      For all flags, launchers and sweepers: marl train --hydra-help
