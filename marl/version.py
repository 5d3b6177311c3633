"""The version of marl. Installed metadata would be out of date in a clone that was pulled since it was installed."""

__version__ = "0.2.0"
