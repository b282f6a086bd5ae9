"""The errors that Cerebro raises on purpose."""

__all__ = ["CerebroError", "ConfigError", "DataError", "Preempted", "SearchFailed"]


class CerebroError(Exception):
    """The base of Cerebro's errors."""


class ConfigError(CerebroError):
    """An argument, a search space or a builder's Estimator cannot be used."""


class DataError(CerebroError):
    """A table cannot be read, or does not fit the model."""


class SearchFailed(CerebroError):
    """No trial succeeded, or no worker could be started."""


class Preempted(CerebroError):
    """The driver got SIGTERM. The search is stored and can be resumed."""


class Untimely(ConfigError):
    """The action is sound, but the search or the trial is in no state for it."""


class StoreError(CerebroError):
    """The store is damaged, or went on failing after retries. No trial is to blame."""
