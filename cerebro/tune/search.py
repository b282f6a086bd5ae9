"""What all searches share: their common arguments, and `fit`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal, TypedDict, Unpack

from cerebro.backend.base import Backend
from cerebro.backend.engines import engine_of, spark_ml
from cerebro.checks import one_of, positive_number, suggestion, whole_number
from cerebro.data.missing import Missing
from cerebro.data.source import Recipe, check_validation
from cerebro.data.tables import kind_of
from cerebro.data.wiring import as_selection
from cerebro.driver.fingerprints import PYTHON, VERSION, Fingerprint, python_version
from cerebro.driver.intake import FromPrepared, FromTable, Intake
from cerebro.driver.needs import Needs
from cerebro.driver.run import Request
from cerebro.errors import ConfigError
from cerebro.events import Limits, Mode, Settings
from cerebro.keras.blueprint import UserCode
from cerebro.keras.engines.choice import chosen_backend
from cerebro.keras.estimator import Builder, Estimator, extras_of
from cerebro.scheduling.policy import Policy
from cerebro.space.tree import Space
from cerebro.storage.formats import FORMAT
from cerebro.storage.search_folder import check_name
from cerebro.storage.store import Store, opened
from cerebro.tracking.logger import Logger
from cerebro.tune.code_digests import code_parts, code_parts_in_format_1
from cerebro.tune.launch import Launch, OpenIntake
from cerebro.tune.live import LiveSearch
from cerebro.tune.result import ModelSelectionResult

Columns = str | Sequence[str] | Mapping[str, Sequence[str]]


class Options(TypedDict, total=False):
    """The keyword-only arguments of every search; see `Search`."""

    mode: Mode | None
    seed: int
    name: str | None
    shuffle: bool
    missing: str | float | Mapping[str, str | float]
    loggers: Sequence[Logger]
    tensorboard: bool
    max_retries: int
    time_budget_s: float | None
    visit_order: Literal["dynamic", "fixed"]
    checkpoint_every: Literal["hop", "epoch"]
    hop_timeout_s: float | None


class Search(ABC):
    """The arguments that every search takes.

    Args:
        backend: A `SparkBackend`, `DaskBackend` or `LocalBackend`.
        store: Holds the prepared data, the journal and the models.
        estimator_gen_fn: The builder: from a dict of parameters to an `Estimator`. A parameter
            named `summary` gets a `Summary` of the training data, and one named `trial_id` that.
        search_space: A dict of `hp_*` dimensions and constants.
        num_epochs: The most epochs that a trial trains for.
        evaluation_metric: Any metric that the model reports. Its validation value ranks trials.
        validation: For `fit`: a fraction of the rows, or a boolean or 0/1 column that marks them.
        label_columns: A list of columns, or a dict from the model's outputs to lists.
        feature_columns: A list of columns, or a dict from the model's inputs to lists.
        verbose: 0 is silent, 1 shows progress, 2 prints a line an epoch, in a terminal and
            after `start` too.
        mode: "min" or "max". Needed unless the metric is a loss or one of Keras's own.
        seed: Decides the split, the samples, the initial weights and the order of rows.
        name: Running the same name again resumes the search, or returns its result.
        shuffle: Whether each hop takes its partition's rows in a new order.
        missing: For nulls, NaNs and infinities: "error", "drop" the row, a number to fill with,
            or a dict from columns to any of those, or to text.
        loggers: A list of `Logger`. Each hears of every trial and epoch.
        tensorboard: Whether to write TensorBoard's logs, under `runs/logs/` in the store.
        max_retries: How often a hop that loses its worker is tried again.
        time_budget_s: Seconds after which the search ends, with the best so far.
        visit_order: "fixed" lets the seed decide it, so that runs repeat exactly.
        checkpoint_every: "epoch" spares the store, and a killed driver loses up to an epoch.
        hop_timeout_s: Seconds after which a hop fails its trial, with the stack where it stood,
            and its worker is replaced. Allow for building the model, which a hop may include.
    """

    _from_table = FromTable

    def __init__(
        self,
        backend: Backend,
        store: Store,
        estimator_gen_fn: Builder,
        search_space: Any,
        num_models: int,
        num_epochs: int,
        evaluation_metric: str,
        validation: float | str,
        label_columns: Columns,
        feature_columns: Columns,
        verbose: int,
        **options: Unpack[Options],
    ) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            known = [*Options.__annotations__, *inspect.signature(type(self)).parameters]
            hint = suggestion(name, known)
            if name in inspect.signature(Estimator).parameters:
                hint = " Give it to the Estimator that the builder returns."
            raise TypeError(f'{type(self).__name__} has no argument "{name}".{hint}')
        if not isinstance(backend, Backend):
            raise ConfigError(
                f"backend must be a backend, such as LocalBackend(); got {backend!r}."
            )
        if not isinstance(evaluation_metric, str):
            raise ConfigError(
                f'evaluation_metric must be a name, such as "accuracy"; got {evaluation_metric!r}.'
            )
        self._store = opened(store)
        self._code = UserCode(_checked_builder(estimator_gen_fn), Space(search_space))
        self._validation = check_validation(validation)
        self._verbose = int(one_of("verbose", verbose, (0, 1, 2)))
        self._name = options.get("name")
        if self._name is not None:
            check_name(self._name)
        self._loggers = _checked_loggers(options.get("loggers", ()))
        self._tensorboard = one_of("tensorboard", options.get("tensorboard", True), (True, False))
        settings = Settings(
            evaluation_metric,
            one_of("mode", options.get("mode"), ("min", "max", None)),
            whole_number("seed", options.get("seed", 0), 0),
            one_of("shuffle", options.get("shuffle", True), (True, False)),
            one_of("visit_order", options.get("visit_order", "dynamic"), ("dynamic", "fixed")),
            self._from_table.holds_out,
        )
        budget, timeout = options.get("time_budget_s"), options.get("hop_timeout_s")
        num_epochs = whole_number("num_epochs", num_epochs)
        policy = self._policy(self._code.space, num_epochs)
        self._request = Request(
            backend,
            self._code.space,
            policy,
            settings,
            Limits(
                whole_number("num_models", num_models),
                num_epochs,
                None if budget is None else positive_number("time_budget_s", budget),
            ),
            Needs(
                as_selection("feature_columns", feature_columns),
                as_selection("label_columns", label_columns, may_be_empty=True),
                Missing.of(options.get("missing", "error")),
                summary="summary" in extras_of(estimator_gen_fn),
            ),
            whole_number("max_retries", options.get("max_retries", 3), 0),
            one_of("checkpoint_every", options.get("checkpoint_every", "hop"), ("hop", "epoch")),
            None if timeout is None else positive_number("hop_timeout_s", timeout),
        )

    @abstractmethod
    def _policy(self, space: Space, num_epochs: int) -> Policy: ...

    def _searcher(self) -> str:
        """The searcher, with the arguments that a resumed search must not change."""
        return type(self).__name__

    def fit(self, data: Any) -> ModelSelectionResult:
        """Prepare `data` in the store, and search on it.

        Args:
            data: A Spark, Dask or pandas DataFrame, an Arrow table, or the path of Parquet or CSV.
        """
        return self._launch().run(self._table(data), self._verbose)

    def fit_on_prepared_data(self) -> ModelSelectionResult:
        """Search on the Parquet files in the store's training and validation folders."""
        return self._launch().run(self._prepared, self._verbose)

    def start(self, data: Any = None) -> LiveSearch:
        """Search in the background, and return at once a handle that steers the search.

        Args:
            data: As for `fit`; by default, the store's prepared data.

        >>> live = search.start(df)
        >>> live.add({"lr": 0.003})
        >>> live.result().best_params
        """
        if data is not None and not engine_of(data) and kind_of(data) == "pandas":
            data = data.copy(deep=False)  # the caller may go on to change its columns
        open_intake = self._prepared if data is None else self._table(data)
        # A table that redraws itself would write over whatever the user does meanwhile.
        return LiveSearch(self._launch(), open_intake, 2 if self._verbose == 2 else 0)

    def to_spark(self) -> Any:
        """The search as a Spark ML `Estimator`, whose model is the best trial's.

        >>> model = Pipeline(stages=[assembler, search.to_spark()]).fit(df)
        >>> model.stages[-1].result.best_params
        """
        return spark_ml().CerebroSearch(self.fit)

    def _table(self, data: Any) -> OpenIntake:
        def intake(request: Request) -> Intake:
            backend, recipe = request.backend, Recipe(self._validation, request.settings.seed, 1)
            open_source = partial(backend._source, self._store, data)
            return self._from_table(self._store, request.needs, backend._map, open_source, recipe)

        return intake

    def _prepared(self, request: Request) -> Intake:
        return FromPrepared(self._store, request.needs, request.backend._map)

    def _launch(self) -> Launch:
        return Launch(
            self._store,
            self._name,
            self._request,
            self._code,
            self._code.packed(),
            self._fingerprint(),
            self._loggers,
            self._tensorboard,
        )

    def _fingerprint(self) -> Fingerprint:
        """All but the data."""
        request, settings = self._request, self._request.settings
        parts = {
            VERSION: str(FORMAT),
            PYTHON: python_version(),
            "searcher": self._searcher(),
            **code_parts(self._code),
            "keras_backend": chosen_backend(),
            "evaluation_metric": settings.metric,
            "mode": str(settings.mode),
            "seed": str(settings.seed),
            "shuffle": str(settings.shuffle),
            "visit_order": settings.visit_order,
            "feature_columns": str(request.needs.features),
            "label_columns": str(request.needs.labels),
            "missing": str(request.needs.missing),
        }
        return Fingerprint(parts, cache(partial(code_parts_in_format_1, self._code)))


def _checked_builder(builder: Any) -> Builder:
    try:
        inspect.signature(builder).bind({}, **dict.fromkeys(extras_of(builder)))
    except TypeError as error:
        raise ConfigError(
            "estimator_gen_fn must be a function that takes a dict of parameters and returns an "
            f"Estimator; got {builder!r} ({error}). Pass the function itself, without calling it."
        ) from None
    return builder  # type: ignore[no-any-return]


def _checked_loggers(loggers: Any) -> list[Logger]:
    found = list(loggers) if isinstance(loggers, list | tuple) else [loggers]
    if not all(isinstance(logger, Logger) for logger in found):
        raise ConfigError(f"loggers must be a list of cerebro.tracking.Logger; got {loggers!r}.")
    return found
