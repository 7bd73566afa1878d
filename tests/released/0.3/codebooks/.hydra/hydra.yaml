hydra:
  run:
    dir: .
  sweep:
    dir: runs/${now:%Y%m%d-%H%M%S}-multirun
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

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
  env: {}
  mode: null
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.output_subdir=null
    - hydra.run.dir=.
    - hydra/job_logging=none
    - hydra/hydra_logging=none
    - hydra.sweep.dir='runs/${now:%Y%m%d-%H%M%S}-multirun'
    task:
    - ++training.batch_size=8
    - ++training.eval_tokens=128
    - ++training.num_samples=1
    - ++training.eval_freq=6
    - ++training.precision=float32
    - ++training.keep_checkpoints=1
    - ++optim.n_iters=12
    - ++logging.log_freq=4
    - ++model.hidden_size=8
    - ++model.n_blocks=2
    - ++model.n_heads=2
    - ++data.codebooks=true
    - ++training.stop_at=9
  job:
    name: jumpflow
    chdir: null
    override_dirname: ++data.codebooks=true,++logging.log_freq=4,++model.hidden_size=8,++model.n_blocks=2,++model.n_heads=2,++optim.n_iters=12,++training.batch_size=8,++training.eval_freq=6,++training.eval_tokens=128,++training.keep_checkpoints=1,++training.num_samples=1,++training.precision=float32,++training.stop_at=9
    id: ???
    num: ???
    config_name: train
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
    cwd: /tmp/scratch
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /tmp/jumpflow-0.3/configs
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      model@chosen.model: null
      corpus@chosen.data: null
      experiment: null
      model: null
      corpus: null
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
