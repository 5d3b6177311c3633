# Each choice names a class. Its annotated fields are the keys, with their defaults and limits:
# `marl train ... --cfg job` prints them all.
defaults:
  - _self_
  # Before task, which Hydra requires for an algo to pull in tuned/<task>_<family>.yaml.
  - algo: mappo
  - model: mlp
  - task: referential
  - logger: local
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# A run folder is marl's to write, so Hydra adds nothing to it.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:run_dir,runs/${now:%Y%m%d-%H%M%S}-sweep}
    subdir: ${hydra.job.num}
