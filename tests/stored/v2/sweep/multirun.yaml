hydra:
  run:
    dir: .
  sweep:
    dir: /home/me/study/sweep
    subdir: JOB
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: 'usage: marl train [KEY=VALUE ...] [-m] [--cfg job]


      Train on a task, for example: marl train task=digits algo=maddpg seed=1 frames=1e6
      run_dir=DIR

      With -m, sweep over comma-separated values. `marl list` describes the choices.

      '
    footer: 'For all flags, launchers and sweepers: marl train --hydra-help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.mode=MULTIRUN
    - hydra.sweep.dir='/home/me/study/sweep'
    - hydra.sweeper.params=null
    task:
    - ++frames=32
    - ++num_envs=4
    - ++algo.steps=4
    - ++eval.episodes=8
    - ++eval.every=16
    - ++device=cpu
    - ++compile=false
    - ++progress=false
    - ++model.hidden=[4]
    - task=lever
    - algo=mappo
    - ++algo.epochs=1
    - ++algo.minibatches=1
    - ++seed=0,1
    - ++run_dir='sweep'
  job:
    name: marl
    chdir: null
    override_dirname: ++algo.epochs=1,++algo.minibatches=1,++algo.steps=4,++compile=false,++device=cpu,++eval.episodes=8,++eval.every=16,++frames=32,++model.hidden=[4],++num_envs=4,++progress=false,++run_dir='sweep',++seed=0,1,algo=mappo,task=lever
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /home/me/study
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /home/me/marl/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: null
      preset: null
      logger: local
      task: lever
      model: mlp
      algo: mappo
      tuned@_global_: lever_ppo
      hydra/env: marl
      hydra/sweeper_preset: null
      hydra/launcher_preset: null
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
algo:
  _target_: marl.algorithms.ppo.MAPPO
  steps: 4
  epochs: 1
  minibatches: 1
  lr: 0.02
  entropy: 0.0
num_envs: 4
frames: 32
model:
  hidden:
  - 4
  _target_: marl.nets.models.MLP
eval:
  every: 16
  episodes: 8
task:
  _target_: marl.games.lever.Lever
logger:
  _target_: marl.runs.loggers.Local
device: cpu
compile: false
progress: false
run_dir: sweep
