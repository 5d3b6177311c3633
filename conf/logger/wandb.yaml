_target_: marl.runs.loggers.Wandb
