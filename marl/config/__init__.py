"""From Hydra overrides and stored YAML to typed settings, and back."""
