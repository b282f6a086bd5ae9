"""A search's arguments, checked, and what follows from them: its fingerprint and its launch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial, wraps
from typing import Any, Literal, NamedTuple, TypeVar, dataclass_transform

from cerebro.backend.base import Backend, get_engine
from cerebro.checks import check_integer, one_of, positive_number, suggestion
from cerebro.data.datasets import check_dataset, is_dataset
from cerebro.data.prepare.partitions import data_files
from cerebro.data.profiling.missing import Missing
from cerebro.data.splitting.sources import open_tables
from cerebro.data.splitting.splitters import (
    KFold,
    Splitter,
    Validation,
    check_validation,
    list_split_columns,
)
from cerebro.data.tensors.wiring import as_selection
from cerebro.driver.providers import DataProvider, FromDatasets, FromPrepared, FromTable
from cerebro.driver.requirements import DataRequirements
from cerebro.driver.resuming.fingerprints import PYTHON, Fingerprint, python_version
from cerebro.driver.resuming.grids import digest_objects
from cerebro.driver.run import Request
from cerebro.driver.warm_start import WarmStart
from cerebro.errors import ConfigError
from cerebro.events import Limits, Mode, Settings
from cerebro.layout import Indexing
from cerebro.scheduling.policies.base import Policy
from cerebro.space.tree import Space
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import check_name
from cerebro.storage.store import Store, opened
from cerebro.tracking.logger import Logger
from cerebro.training import frameworks
from cerebro.training.frameworks import Setup
from cerebro.tune.launch import Launch, OpenProvider, ResultOf
from cerebro.tune.same_code import code_parts
from cerebro.usercode.code import Builder, UserCode, list_extras
from cerebro.usercode.scorer import Scorer

Columns = str | Sequence[str] | Mapping[str, Sequence[str]]

T = TypeVar("T")


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def takes_arguments(kind: type[T]) -> type[T]:
    """Makes the class's fields its arguments, as `dataclass` does, with a hint for a wrong name."""
    assign = dataclass(eq=False, repr=False)(kind).__init__

    @wraps(assign)
    def check_and_assign(self: T, /, *positional: Any, **named: Any) -> None:
        _refuse_unknown(named, kind)
        assign(self, *positional, **named)

    kind.__init__ = check_and_assign  # type: ignore[method-assign, assignment]
    return kind


@takes_arguments
class Arguments:
    """The arguments of every search but `verbose`, in order. `Search` describes them."""

    backend: Backend
    store: Store | OpenStore
    estimator_gen_fn: Builder
    search_space: Any
    num_models: int
    num_epochs: int
    evaluation_metric: str | Scorer = "loss"
    validation: Validation = 0.25
    label_columns: Columns = ("label",)
    feature_columns: Columns = ("features",)
    _: KW_ONLY
    mode: Mode | None = None
    seed: int = 0
    name: str | None = None
    shuffle: bool | Literal["never"] = True
    missing: str | float | Mapping[str, str | float] = "error"
    loggers: Sequence[Logger] = ()
    tensorboard: bool = True
    max_retries: int = 3
    time_budget_s: float | None = None
    visit_order: Literal["dynamic", "fixed"] = "dynamic"
    checkpoint_every: Literal["hop", "epoch"] = "hop"
    hop_timeout_s: float | None = None
    keep: Literal["last", "best"] = "last"
    warm_start: Any = None
    epochs_per_pass: int = 1
    fuse: Literal["auto", False] = "auto"
    keep_models: int | None = None
    overwrite: bool = False


class Searcher(NamedTuple):
    """A method of searching, such as ASHA.

    Attributes:
        make_policy: Makes its policy, from the space and `num_epochs`.
        describe: Gives its name, with the arguments that a resumed search must not change.
    """

    make_policy: Callable[[Space, int], Policy]
    describe: Callable[[], str]


class SearchDefinition:
    """A search's checked arguments: all that defines it but its data."""

    def __init__(
        self,
        searcher: Searcher,
        given: Arguments,
        verbose: int,
        from_table: type[FromTable] = FromTable,
    ) -> None:
        engine = get_engine(given.backend)
        self._searcher, self._backend, self._from_table = searcher, given.backend, from_table
        metric, mode, scorer = _check_metric(given.evaluation_metric, given.mode)
        self.store = opened(given.store)
        builder = _check_builder(given.estimator_gen_fn)
        self.code = UserCode(builder, Space(given.search_space), scorer)
        self.validation = check_validation(given.validation)
        self.verbose = int(one_of("verbose", verbose, (0, 1, 2)))
        self.name = given.name
        if self.name is not None:
            check_name(self.name)
        self.overwrite = bool(one_of("overwrite", given.overwrite, (True, False)))
        self._loggers = _check_loggers(given.loggers)
        self._tensorboard = one_of("tensorboard", given.tensorboard, (True, False))
        shuffle = one_of("shuffle", given.shuffle, (True, False, "never"))
        settings = Settings(
            metric,
            mode,
            check_integer("seed", given.seed, 0),
            shuffle is True,
            one_of("visit_order", given.visit_order, ("dynamic", "fixed")),
            from_table.holds_out,
            one_of("keep", given.keep, ("last", "best")),
            scorer is not None,
            check_integer("epochs_per_pass", given.epochs_per_pass),
            shuffle == "never",
            one_of("fuse", given.fuse, ("auto", False)) == "auto",
        )
        if settings.in_order:
            _require_order_can_hold(settings, self.validation)
        earlier = getattr(given.warm_start, "_state", given.warm_start)
        warm = None if earlier is None else WarmStart(earlier, self.store, self.name)
        self._warm_start = warm
        budget, timeout = given.time_budget_s, given.hop_timeout_s
        num_epochs = check_integer("num_epochs", given.num_epochs)
        policy = searcher.make_policy(self.code.space, num_epochs)
        limits = Limits(
            check_integer("num_models", given.num_models),
            num_epochs,
            None if budget is None else positive_number("time_budget_s", budget),
        )
        self.request = Request(
            engine,
            self.code.space,
            policy,
            replace(settings, epochs_per_shape=self._estimate_epochs_per_shape(policy, limits)),
            limits,
            DataRequirements(
                as_selection("feature_columns", given.feature_columns),
                as_selection("label_columns", given.label_columns, may_be_empty=True),
                Missing.of(given.missing),
                summary="summary" in list_extras(builder),
            ),
            check_integer("max_retries", given.max_retries, 0),
            one_of("checkpoint_every", given.checkpoint_every, ("hop", "epoch")),
            None if timeout is None else positive_number("hop_timeout_s", timeout),
            lambda: warm.trials(self.code.space, settings) if warm else None,
            None if given.keep_models is None else check_integer("keep_models", given.keep_models),
        )

    def make_provider(self, data: Any, validation_data: Any = None) -> OpenProvider:
        """What opens the provider that prepares this table in the store, or reads data sets.

        With no `data`, those are the Trainer's own.
        """
        if data is None and validation_data is not None:
            raise ConfigError("validation_data needs data too: pass both, or neither.")
        if validation_data is not None and self.validation != Arguments.validation:
            raise ConfigError(
                f"The search has validation={self.validation!r}, and validation_data too. Leave "
                "out one of them."
            )
        if data is None or is_dataset(data) or is_dataset(validation_data):
            made = self._provide_datasets(data, validation_data)
            return lambda _: made
        validation = self.validation if validation_data is None else None
        return partial(self._open_table, data, validation_data, validation)

    def _open_table(
        self, data: Any, validation_data: Any, validation: Validation | None, request: Request
    ) -> DataProvider:
        engine = request.engine
        opener = partial(open_tables, partial(engine.source, self.store), data, validation_data)
        return self._from_table(
            self.store, request.requirements, engine.map, opener, validation, request.settings
        )

    def make_default_provider(self) -> OpenProvider:
        """What opens the provider of a search that is started without data."""
        return self.make_provider(None) if self.relies_on_builder() else self.prepared

    def relies_on_builder(self) -> bool:
        """Whether, without data, only a Trainer can have rows: the store has none prepared."""
        return self._reads_datasets() and not data_files(self.store, self.store.train_path)

    def _reads_datasets(self) -> bool:
        return any(frameworks.named(n).reads_datasets for n in frameworks.find_used(self.code))

    def _provide_datasets(self, data: Any, validation_data: Any) -> DataProvider:
        request, split = self.request, self.validation
        named = {"data": data, "validation_data": validation_data}
        given = {name: each for name, each in named.items() if each is not None}
        for name, dataset in given.items():
            check_dataset(name, dataset)
        if not self._reads_datasets():
            raise ConfigError(
                "A data set that is no table needs a builder in PyTorch. Pass a table."
                if given
                else "The search was given no data, which only a builder that returns a Trainer "
                "can do without. Call fit(data), or fit_on_prepared_data()."
            )
        _require_no_columns(split, request.requirements, has_data=bool(given))
        fraction = split if isinstance(split, float) else None
        folds = split.k if isinstance(split, KFold) else None
        indexing = Indexing(1, fraction, folds, not given, split != Arguments.validation)
        parts = self.store, request.requirements, request.engine.map
        return FromDatasets(*parts, list(given.values()), indexing, request.settings)

    def prepared(self, request: Request) -> DataProvider:
        """The provider of the data that is already in the store."""
        if isinstance(self.validation, Splitter):
            raise ConfigError(
                f"Prepared data is split already, so {self.validation!r} would have no effect. "
                "Call fit(data), or give a Holdout to prepare_data."
            )
        store = self.store
        open_copy = partial(self._open_table, store.train_path, store.val_path, None, request)
        parts = store, request.requirements, request.engine.map
        provider = FromPrepared(*parts, open_copy if request.settings.shuffle else None)
        if self.validation != Arguments.validation:
            provider.require_split_by(self.validation)
        if request.settings.in_order and provider.is_shuffled:
            raise ConfigError(
                'prepare_data has shuffled these rows, so shuffle="never" cannot give the table\'s '
                "order. Call fit(data), or put Parquet files of your own in the store's folders."
            )
        return provider

    def launch(self, result_of: ResultOf) -> Launch:
        """The search with the user's code as it stands now."""
        setup = frameworks.read_setup(frameworks.find_used(self.code))
        return Launch(
            self.store,
            self.name,
            self.request,
            self._backend,
            self.code,
            frameworks.packed(self.code, setup),
            setup,
            self.fingerprint(setup),
            self._loggers,
            self._tensorboard,
            result_of,
            self.overwrite,
        )

    def fingerprint(self, setup: Setup) -> Fingerprint:
        """The search's fingerprint, less the data's parts, which its provider adds."""
        request, settings = self.request, self.request.settings
        parts = {
            PYTHON: python_version(),
            "searcher": self._searcher.describe(),
            **code_parts(self.code, setup),
            **digest_objects(self.code, self._searcher.describe()),
            **{key: value for environment in setup.values() for key, value in environment.items()},
            "evaluation_metric": settings.metric,
            "mode": str(settings.mode),
            "seed": str(settings.seed),
            "shuffle": "never" if settings.in_order else str(settings.shuffle),
            "visit_order": settings.visit_order,
            "feature_columns": str(request.requirements.features),
            "label_columns": str(request.requirements.labels),
            "missing": str(request.requirements.missing),
            "keep": settings.keep,
            "epochs_per_pass": str(settings.epochs_per_pass),
            "warm_start": repr(self._warm_start.name if self._warm_start else None),
        }
        return Fingerprint(parts)

    def _estimate_epochs_per_shape(self, policy: Policy, limits: Limits) -> float:
        limits = policy.attainable(limits)
        folds = self.validation.k if isinstance(self.validation, KFold) else 1
        epochs_per_trial = folds * policy.outline(limits)[0] / limits.num_models
        return epochs_per_trial * self.code.space.estimate_alike(limits.num_models)


def _refuse_unknown(options: Mapping[str, Any], kind: type) -> None:
    known = inspect.signature(kind).parameters
    for name in options.keys() - known.keys():
        hint = suggestion(name, known)
        estimators = (frameworks.named(each).estimator for each in frameworks.BUILT_IN)
        if any(name in inspect.signature(estimator).parameters for estimator in estimators):
            hint = " Give it to the Estimator that the builder returns."
        raise TypeError(f'{kind.__name__} has no argument "{name}".{hint}')


def _require_order_can_hold(settings: Settings, validation: Validation) -> None:
    """Refuses the options under which an epoch cannot follow the table's order."""
    if settings.epochs_per_pass > 1:
        raise ConfigError(
            'shuffle="never" cannot go with epochs_per_pass, whose epochs take a part of each '
            "partition. Leave out one of them."
        )
    if isinstance(validation, KFold) and (validation.stratify or validation.group):
        raise ConfigError(
            f'shuffle="never" cannot go with {validation!r}, whose folds take rows from all over '
            f"the table. Use KFold({validation.k}), whose folds are runs of rows, or a Holdout."
        )


def _require_no_columns(split: Validation, requirements: DataRequirements, has_data: bool) -> None:
    """Refuses the options that need a table's columns, for a search of data sets."""
    if list_split_columns(split):
        raise ConfigError(
            f"validation={split!r} goes by a column, and a data set has none. Use a fraction or a "
            "plain KFold, or split it yourself, and pass the part to validate on as "
            f"{'validation_data' if has_data else 'eval_dataset'}."
        )
    if requirements.missing != Missing.of(Arguments.missing):
        raise ConfigError("missing is for a table's columns. Have the data set fill its own gaps.")
    if requirements.summary and not has_data:
        raise ConfigError("The builder asks for a summary, but the search was given no data.")


def _check_metric(metric: Any, mode: Any) -> tuple[str, Mode | None, Scorer | None]:
    """The metric's name, which way is better if that is known, and the Scorer if it is one."""
    mode = one_of("mode", mode, ("min", "max", None))
    if isinstance(metric, Scorer):
        if mode not in (None, metric.mode):
            raise ConfigError(
                f'mode is "{mode}", but the Scorer\'s is "{metric.mode}". Leave it out.'
            )
        return str(metric.name), metric.mode, metric
    if not isinstance(metric, str):
        raise ConfigError(
            'evaluation_metric must be a name, such as "accuracy", or a Scorer, such as '
            f'Scorer(roc_auc_score, "max"); got {metric!r}.'
        )
    return metric, mode, None


def _check_builder(builder: Any) -> Builder:
    try:
        inspect.signature(builder).bind({}, **dict.fromkeys(list_extras(builder)))
    except TypeError as error:
        raise ConfigError(
            "estimator_gen_fn must be a function that takes a dict of parameters and returns an "
            f"Estimator; got {builder!r} ({error}). Pass the function itself, without calling it."
        ) from None
    return builder  # type: ignore[no-any-return]


def _check_loggers(loggers: Any) -> list[Logger]:
    found = list(loggers) if isinstance(loggers, list | tuple) else [loggers]
    if not all(isinstance(logger, Logger) for logger in found):
        raise ConfigError(f"loggers must be a list of cerebro.tracking.Logger; got {loggers!r}.")
    return found
