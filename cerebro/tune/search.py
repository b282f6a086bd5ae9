"""What all searches share: their common arguments, and `fit`."""

from abc import ABC, abstractmethod
from typing import Any

from cerebro.backend.frames import spark_ml
from cerebro.data.sources.tables import is_instance
from cerebro.errors import SearchFailed
from cerebro.scheduling.policies.base import Policy
from cerebro.space.tree import Space
from cerebro.tune.definition import Arguments, SearchDefinition, Searcher, takes_arguments
from cerebro.tune.launch import OpenProvider
from cerebro.tune.live import LiveSearch
from cerebro.tune.rehearsal.debug import debug
from cerebro.tune.result import ModelSelectionResult


@takes_arguments
class Search(Arguments, ABC):
    """The arguments that every search takes.

    Args:
        backend: A `SparkBackend`, `DaskBackend` or `LocalBackend`.
        store: Holds the prepared data, the journal and the models.
        estimator_gen_fn: The builder: from a dict of parameters to an `Estimator`, or to a compiled
            Keras model. A parameter named `summary` gets a `Summary` of the training data, and one
            named `trial_id` that.
        search_space: A dict of constants and dimensions: `hp_*`, or SciPy's or Optuna's
            distributions.
        num_epochs: The most epochs that a trial trains for.
        evaluation_metric: What ranks trials: the validation value of a metric that the model
            reports, a value that a callback logs at each epoch's end, or a `Scorer`.
        validation: For `fit`: a fraction of the rows, a boolean or 0/1 column that marks them, a
            `Holdout` or a `KFold`.
        label_columns: A list of columns, or a dict from the model's outputs to lists.
        feature_columns: A list of columns, or a dict from the model's inputs to lists.
        verbose: 0 is silent, 1 shows progress, 2 prints a line an epoch, in a terminal and
            after `start` too.
        mode: "min" or "max". Needed unless the metric is a loss or one of Keras's own.
        seed: Decides the split, the samples, the initial weights and the order of rows.
        name: Running the same name again resumes the search, or returns its result.
        shuffle: False keeps the table's order, as it is prepared and within each partition.
            "never" also takes the partitions in order, so each epoch follows the table.
        missing: For nulls, NaNs and infinities: "error", "drop" the row, a number to fill with,
            the training rows' "mean", "median" or "most_frequent", or a dict from columns to any
            of those, or to text.
        loggers: A list of `Logger`. Each hears of every trial and epoch.
        tensorboard: Whether to write TensorBoard's logs, under `runs/logs/` in the store.
        max_retries: How often a hop that loses its worker is tried again.
        time_budget_s: Seconds after which the search ends, with the best so far.
        visit_order: "fixed" lets the seed decide it, so that runs repeat exactly.
        checkpoint_every: "epoch" spares the store, and a killed driver loses up to an epoch.
        hop_timeout_s: Seconds after which a hop fails its trial, with the stack where it stood,
            and its worker is replaced. Allow for building the model, which a hop may include.
        keep: "best" gives each trial the model and the score of its best epoch, not of its last.
        warm_start: An earlier result, or the name of a search in this store. Its best points are
            tried first, and its scores guide the sampler.
        epochs_per_pass: With k, an epoch covers 1/k of each partition, and k epochs cover each row
            once. `num_epochs`, callbacks and schedulers count those short epochs.
        fuse: With "auto", trials and folds of one shape train together, where that is quicker.
            With False each trains by itself, in a plain loop. A resumed search may change it.
        keep_models: With n, only the best n trials keep their models and checkpoints.
        overwrite: If the store has a search of this name that differs, delete that first.
    """

    verbose: int = 1

    def __post_init__(self) -> None:
        searcher = Searcher(self._policy, self._searcher)
        self._definition = SearchDefinition(searcher, self, self.verbose)

    @abstractmethod
    def _policy(self, space: Space, num_epochs: int) -> Policy:
        """Make the policy that picks the trials, and says how long each trains."""

    def _searcher(self) -> str:
        """The searcher's name, with the arguments that a resumed search must not change."""
        return type(self).__name__

    def fit(self, data: Any = None, validation_data: Any = None) -> ModelSelectionResult:
        """Prepare `data` in the store, and search on it.

        Args:
            data: A DataFrame of Spark, Dask, pandas or Polars; a `datasets.Dataset`; any table
                that offers an Arrow stream; the path of Parquet, CSV, JSON or Delta; or a `CSV`, a
                `Delta` or `Images`.
                A map-style torch `Dataset` is not prepared: the workers read it by index. Leave
                `data` out if the builder returns a `Trainer` that has its own data sets.
            validation_data: A table to validate on. All of `data` is then trained on.
        """
        return self._run(self._definition.make_provider(data, validation_data))

    def fit_on_prepared_data(self) -> ModelSelectionResult:
        """Search on the Parquet files in the store's training and validation folders."""
        return self._run(self._definition.prepared)

    def start(self, data: Any = None, validation_data: Any = None) -> LiveSearch:
        """Search in the background, and return at once a handle that steers the search.

        Args:
            data: As for `fit`; by default, the store's prepared data, or if it has none, the
                `Trainer`'s own.
            validation_data: As for `fit`.

        >>> live = search.start(df)
        >>> live.add({"lr": 0.003})
        >>> live.result().best_params
        """
        definition = self._definition
        if data is None and validation_data is None:
            open_provider = definition.make_default_provider()
        else:
            open_provider = definition.make_provider(*map(_as_it_is_now, (data, validation_data)))
        # A table that redraws itself would write over whatever the user does meanwhile.
        verbose = 2 if definition.verbose == 2 else 0
        return LiveSearch(definition.launch(ModelSelectionResult), open_provider, verbose)

    def debug(self, data: Any = None, params: dict[str, Any] | None = None) -> dict[str, Any]:
        """Run a few steps of one trial's training and validation here, and return their logs.

        So `breakpoint()` works, and an error comes with its whole traceback. It stores nothing.

        Args:
            data: As for `start`.
            params: The trial's. Those that are left out are the first trial's.

        >>> search.debug(df, {"width": 64})
        """
        return debug(self._definition, data, params or {})

    def to_spark(self) -> Any:
        """The search as a Spark ML `Estimator`, whose model is the best trial's.

        >>> model = Pipeline(stages=[assembler, search.to_spark()]).fit(df)
        >>> model.stages[-1].result.best_params
        """
        return spark_ml().CerebroSearch(self.fit)

    def _run(self, open_provider: OpenProvider) -> ModelSelectionResult:
        launch = self._definition.launch(ModelSelectionResult)
        try:
            result: ModelSelectionResult = launch.run(open_provider, self._definition.verbose)
        except SearchFailed as failure:
            failure.add_note("To run a trial in this process, under a debugger, call search.debug.")
            raise
        return result


def _as_it_is_now(data: Any) -> Any:
    """The caller may go on to change a pandas DataFrame's columns."""
    return data.copy(deep=False) if is_instance(data, "pandas", "DataFrame") else data


def get_definition(search: Search) -> SearchDefinition:
    return search._definition


def fit_or_default(search: Search, data: Any, validation_data: Any = None) -> ModelSelectionResult:
    """As `fit`, but without data it takes the store's prepared data if there is any."""
    if data is None and validation_data is None and not get_definition(search).relies_on_builder():
        return search.fit_on_prepared_data()
    return search.fit(data, validation_data)
