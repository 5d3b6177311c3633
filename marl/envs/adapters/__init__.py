"""Other libraries' envs as TorchRL envs in the multi-agent layout."""
