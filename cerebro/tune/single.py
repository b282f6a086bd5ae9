"""Training one model, with no search."""

from typing import Any

from cerebro.backend.base import Backend
from cerebro.data.splitting.splitters import Validation
from cerebro.storage.store import Store
from cerebro.tune.definition import Arguments, Columns
from cerebro.tune.search import fit_or_default
from cerebro.tune.searchers import GridSearch
from cerebro.tune.trained import TrainedModel
from cerebro.usercode.code import Builder
from cerebro.usercode.scorer import Scorer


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
