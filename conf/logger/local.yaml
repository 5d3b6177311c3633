_target_: marl.runs.loggers.Local
