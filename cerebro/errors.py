"""The errors that Cerebro raises on purpose."""

from cerebro.credentials import hide_credentials

__all__ = ["CerebroError", "ConfigError", "DataError", "Preempted", "SearchFailed", "StoreError"]


class CerebroError(Exception):
    """The base of Cerebro's errors. Their messages show no credential."""

    def __init__(self, *args: object) -> None:
        super().__init__(*map(hide_credentials, args))


class ConfigError(CerebroError):
    """An argument, a search space or a builder's Estimator cannot be used."""


class DataError(CerebroError):
    """A table cannot be read, or does not fit the model."""


class SearchFailed(CerebroError):
    """No trial succeeded, or no worker could be started."""


class Preempted(CerebroError):
    """The driver got SIGTERM. The search is stored and can be resumed."""


class StoreError(CerebroError):
    """The store went on failing, or holds something damaged. The message names the file."""


class Untimely(ConfigError):
    """The action is sound, but the search or the trial is in no state for it."""


class Damaged(StoreError):
    """A stored file is missing, or is not what was written."""


class DamagedData(DataError, StoreError):
    """A file of prepared rows is damaged, or has been replaced; the two look alike.

    No trial is to blame, so it ends the run and not a trial.
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause: str = self.args[0]

    def __str__(self) -> str:
        return " ".join(filter(None, self.args))
