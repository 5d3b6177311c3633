# marl's config groups, for `marl train` and for the defaults list of any Hydra app.
# Each choice names a class. Its annotated fields are the keys, with their defaults and limits:
# `marl train ... --cfg job` prints them all.
defaults:
  # Before task, which Hydra requires for an algo to pull in tuned/<task>_<family>.yaml.
  - algo: mappo
  - model: mlp
  - task: referential
  - logger: local
  # Defaults that go with a key, such as task.fine_tune=true. They replace the tuned ones.
  - preset: null
  - experiment: null
