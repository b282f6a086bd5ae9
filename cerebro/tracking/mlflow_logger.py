"""`MLflowLogger`. MLflow is imported only when one is made."""

from cerebro.checks import positive_number, require_extra
from cerebro.errors import ConfigError
from cerebro.tracking.logger import Logger


class MLflowLogger(Logger):
    """Logs a parent run for the search, a child for each trial, and the best model.

    It works in a thread of its own, so a slow or absent server does not hold up training. It
    needs the `mlflow` extra.

    Args:
        tracking_uri: MLflow's own setting by default.
        experiment: Its name; it is made if need be. By default that of the active run, or the one
            that MLflow has been set to, or else "cerebro". On Databricks a notebook's own comes
            before that, and a name that is not a path is taken to be in your home folder.
        log_model: Whether to log the best model, as the parent run's artifact "model".
        registered_model_name: If given, the best model is registered under it.
        flush_timeout_s: The longest that `fit` waits at its end for what is still to be sent.

    Attributes:
        run_id: The parent run of the latest search; None until the server has been reached.
        model_uri: For `mlflow.pyfunc.load_model`; None until the model has been logged.

    >>> logger = MLflowLogger("http://localhost:5000", "occupancy")
    >>> GridSearch(backend, store, build, space, 5, loggers=[logger]).fit(df)
    >>> mlflow.pyfunc.load_model(logger.model_uri).predict(test_df)
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        *,
        log_model: bool = True,
        registered_model_name: str | None = None,
        flush_timeout_s: float = 120,
    ) -> None:
        self.tracking_uri = None if tracking_uri is None else str(tracking_uri)
        _check_uri(self.tracking_uri)
        for name, value in (
            ("experiment", experiment),
            ("registered_model_name", registered_model_name),
        ):
            if value is not None and not (isinstance(value, str) and value):
                raise ConfigError(f"{name} must be a name; got {value!r}.")
        if registered_model_name and not log_model:
            raise ConfigError(
                "registered_model_name needs log_model=True: only that is registered."
            )
        self.experiment = experiment
        self.log_model = log_model
        self.registered_model_name = registered_model_name
        self.flush_timeout_s = positive_number("flush_timeout_s", flush_timeout_s)
        self.run_id: str | None = None
        self.model_uri: str | None = None


def _check_uri(given: str | None) -> None:
    with require_extra("mlflow", "MLflowLogger"):
        import mlflow
        from mlflow.tracking._tracking_service.utils import _tracking_store_registry
    uri = given or mlflow.get_tracking_uri()
    try:
        _tracking_store_registry.get_store_builder(uri)
    except (mlflow.MlflowException, ValueError):  # whose message has the whole URI
        raise ConfigError(
            'tracking_uri must be like "http://host:5000" or "sqlite:///mlflow.db"; MLflow does '
            f'not know the scheme "{uri.partition(":")[0]}".'
        ) from None
