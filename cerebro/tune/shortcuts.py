"""Searching in one call, and training one model."""

import math
from typing import Any

from cerebro.backend.base import Backend
from cerebro.backend.local import LocalBackend
from cerebro.checks import check_integer
from cerebro.data.splitting.splitters import Validation
from cerebro.errors import ConfigError
from cerebro.space.tree import Space
from cerebro.storage.open_store import PathLike
from cerebro.storage.store import Store
from cerebro.tune.definition import Arguments, Columns
from cerebro.tune.result import ModelSelectionResult
from cerebro.tune.search import fit_or_default
from cerebro.tune.searchers import ASHASearch, GridSearch
from cerebro.tune.trained import TrainedModel
from cerebro.usercode.code import Builder
from cerebro.usercode.scorer import Scorer


def search(
    build: Builder,
    space: Any,
    data: Any = None,
    *,
    epochs: int,
    trials: int | None = None,
    backend: Backend | None = None,
    store: Store | PathLike = "cerebro-runs",
    validation_data: Any = None,
    **options: Any,
) -> ModelSelectionResult:
    """Search the space's whole grid, or with `trials` draw so many by ASHA.

    Args:
        build: The builder: from a dict of parameters to an `Estimator`, a `Trainer` or a compiled
            Keras model.
        space: A dict of constants and dimensions, such as `hp_choice`.
        data: As for `fit`.
        epochs: The most that a trial trains for.
        trials: How many to draw.
        backend: By default, workers on this machine.
        store: Where the prepared data, the journal and the models go.
        validation_data: As for `fit`.
        **options: Any other arguments of `GridSearch` or `ASHASearch`.

    >>> result = cerebro.search(build, {"lr": hp_choice([0.01, 0.001])}, df, epochs=5)
    """
    for name, own in {"num_epochs": "epochs", "num_models": "trials"}.items():
        if name in options:
            raise TypeError(f'search has no argument "{name}". Write {own}=.')
    if trials is None and Space(space).size == math.inf:
        raise ConfigError("The space has too many points for a grid. Say how many: trials=20.")
    shared: Any = backend or LocalBackend(), store, build, space
    options["num_epochs"] = check_integer("epochs", epochs)
    if trials is None:
        return fit_or_default(GridSearch(*shared, **options), data, validation_data)
    options["num_models"] = check_integer("trials", trials)
    return fit_or_default(ASHASearch(*shared, **options), data, validation_data)


def train(
    backend: Backend,
    store: Store,
    estimator_gen_fn: Builder,
    data: Any,
    num_epochs: int,
    evaluation_metric: str | Scorer = Arguments.evaluation_metric,
    validation: Validation = Arguments.validation,
    label_columns: Columns = Arguments.label_columns,
    feature_columns: Columns = Arguments.feature_columns,
    verbose: int = GridSearch.verbose,
    **options: Any,
) -> TrainedModel:
    """Train one model. It is stored, logged and resumed as a search of one trial is.

    The builder gets an empty dict. `data` is as for `start`, and `Search` has the other arguments.
    One model keeps all workers busy only if its `Estimator` has `data_parallel`.

    >>> model = train(backend, store, build, df, num_epochs=10)
    >>> model.transform(test_df)
    """
    search = TrainSearch(
        backend, store, estimator_gen_fn, {}, num_epochs, evaluation_metric, validation,
        label_columns, feature_columns, verbose, **options,
    )  # fmt: skip
    return fit_or_default(search, data).get_best_model()


class TrainSearch(GridSearch):
    """The one-trial search behind `train`, so that a name made up for it starts with "train"."""
