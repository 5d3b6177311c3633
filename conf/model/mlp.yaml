_target_: marl.nets.models.MLP
