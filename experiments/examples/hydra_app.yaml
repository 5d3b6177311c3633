defaults:
  - marl  # The groups task, algo, model, logger, preset and experiment.
  - override task: speaker_listener
  - _self_

# The app's own key, which it takes out before it calls marl.
test_episodes: 500

# Any of marl's keys. One that is not here, or among the tuned defaults, is set with ++ on the command line.
seed: 0
run_dir: ${hydra:runtime.output_dir}

hydra:
  searchpath:
    - pkg://marl.conf
