_target_: marl.envs.adapters.farama.Gymnasium
