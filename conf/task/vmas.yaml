_target_: marl.envs.adapters.vmas.VMAS
