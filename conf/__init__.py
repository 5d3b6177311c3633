"""The built-in configs. A Hydra app finds them with `pkg://marl.conf` in its `hydra.searchpath`."""
