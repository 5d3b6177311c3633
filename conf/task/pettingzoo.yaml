_target_: marl.envs.adapters.farama.PettingZoo
