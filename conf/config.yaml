# The primary config of `marl train`. Hydra's own settings are in hydra/env/marl.yaml.
defaults:
  - marl
