_target_: marl.nets.models.GRU
