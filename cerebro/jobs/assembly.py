"""Making the objects that run a job."""

import inspect
import json
import os
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cerebro import tune
from cerebro.backend.base import Backend
from cerebro.backend.dask.backend import DaskBackend, dask_client
from cerebro.backend.local import LocalBackend
from cerebro.backend.spark.backend import SparkBackend, spark_session
from cerebro.errors import ConfigError
from cerebro.jobs import schema
from cerebro.jobs.builders import ScorerFunctions
from cerebro.jobs.spaces import make_space
from cerebro.jobs.tables import OPTIONS, table_at
from cerebro.storage.addresses import is_uri
from cerebro.tracking import MLflowLogger
from cerebro.tune.search import Search, get_definition
from cerebro.usercode.code import Builder

_METHODS: dict[str, Any] = {
    "grid": tune.GridSearch,
    "random": tune.RandomSearch,
    "tpe": tune.TPESearch,
    "asha": tune.ASHASearch,
    "pbt": tune.PBTSearch,
}
_ONLY_FOR = {"master": ["spark"], "conf": ["spark"], "address": ["dask"], "nics": ["spark", "dask"]}


def read_job(file: Path) -> schema.Job:
    try:
        content = file.read_bytes()
        return schema.parse(tomllib.loads(content.decode(json.detect_encoding(content))))
    except OSError as error:
        raise ConfigError(f"The job file {file} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{file} is not in UTF-8. Save it in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file} is not valid TOML: {error}.") from None
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def resolve_path(path: str, folder: Path) -> str:
    """A URI as it is, or a path taken from `folder`."""
    return path if is_uri(path) else str(folder / Path(path).expanduser())


def stand_in(job: schema.Job) -> Backend:
    """A backend that checks the job's settings, and starts no cluster."""
    settings = job.backend
    for key, kinds in _ONLY_FOR.items():
        if key in settings.given() and settings.kind not in kinds:
            allowed = " or ".join(f'"{kind}"' for kind in kinds)
            raise ConfigError(
                f'"backend.{key}" is only for kind = {allowed}, and this job\'s is '
                f'"{settings.kind}". Remove the key, or change the kind.'
            )
    if settings.kind != "spark" and "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit sets it
        warnings.warn(
            f'Under spark-submit, a job with kind = "{settings.kind}" uses no executors. To train '
            'on them, set kind = "spark" in [backend].',
            stacklevel=1,
        )
    return LocalBackend(settings.workers, **settings.given("kind", "workers", *_ONLY_FOR))


@contextmanager
def open_backend(job: schema.Job, verbose: int) -> Iterator[Backend]:
    """The job's backend. A Spark session or a Dask client for it lasts as long as the block."""
    settings = job.backend
    options = settings.given("kind", "workers", "master", "conf", "address")
    options["verbose"] = verbose
    if settings.kind == "local":
        yield LocalBackend(settings.workers, **options)
    elif settings.kind == "dask":
        with dask_client(settings.address, settings.workers) as client:
            yield DaskBackend(client, settings.workers, **options)
    else:
        conf = flatten_settings(settings.conf or {})
        with spark_session(job.name or "cerebro", settings.master, conf) as spark:
            yield SparkBackend(spark, settings.workers, **options)


def make_search(
    job: schema.Job,
    folder: Path,
    builder: Builder,
    backend: Backend,
    verbose: int,
    scoring: ScorerFunctions = (None, None),
) -> Search:
    """The search that the job describes. Its relative paths start at `folder`.

    `scoring` has the functions that "search.scorer" and "search.predict" name.
    """
    method, data = job.search.method, job.data
    options = job.search.given("method", "epochs", "models", "metric", "scorer", "predict")
    for key in options.keys() - inspect.signature(_METHODS[method]).parameters.keys():
        raise ConfigError(f'"search.{key}" does not apply to method = "{method}". Remove it.')
    if (method == "grid") != (job.search.models is None):
        raise ConfigError(
            '"search.models" does not apply to a grid, which trains every combination. Remove it.'
            if method == "grid"
            else f'The key "search.models" is missing: method = "{method}" needs a count.'
        )
    if job.search.models:
        options["num_models"] = job.search.models
    splits = [f'"data.{key}"' for key in ("validation", "validation_data") if key in data.given()]
    reading = [f'"data.{key}"' for key in ("format", *OPTIONS) if key in data.given()]
    of_files = [key for key in splits + reading if key != '"data.validation"']
    if of_files and data.path is None:
        raise _needs_path(of_files[0])
    make_tables(job, folder)  # which checks those keys
    if len(splits) > 1:
        raise ConfigError(f"The job has both {' and '.join(splits)}. Remove one.")
    if isinstance(data.validation, schema.Split):
        options["validation"] = _splitter(data.validation)
    search: Search = _METHODS[method](
        backend,
        resolve_path(job.store, folder),
        builder,
        make_space(job.space),
        num_epochs=job.search.epochs,
        evaluation_metric=_metric(job.search, *scoring),
        feature_columns=data.features,
        label_columns=data.labels,
        name=job.name,
        verbose=verbose,
        loggers=[MLflowLogger(**_mlflow(job.mlflow, folder))] if job.mlflow else [],
        **data.given("path", "validation_data", "features", "labels", "format", *OPTIONS) | options,
    )
    if splits and data.path is None and not get_definition(search).relies_on_builder():
        raise _needs_path(splits[0])
    return search


def _needs_path(key: str) -> ConfigError:
    return ConfigError(
        f'{key} needs "data.path". Without a path, the store\'s prepared data is used as it is '
        "split, or else the data sets of the Trainer that the builder returns."
    )


def make_tables(job: schema.Job, folder: Path) -> tuple[Any, Any]:
    """The job's data and its validation data, each None if it has none.

    Both are in one format. A Delta table's version is only the first one's.
    """
    own, path, held_out = job.data.given(), job.data.path, job.data.validation_data
    shared = job.data.given("version", "timestamp")
    return (
        path and table_at(resolve_path(path, folder), own, '"data.{}"'),
        held_out and table_at(resolve_path(held_out, folder), shared, '"data.{}"'),
    )


def _splitter(split: schema.Split) -> tune.Holdout | tune.KFold:
    if (split.fraction is None) == (split.k is None):
        raise ConfigError(
            '"data.validation" needs either "fraction", for a holdout, or "k", for folds.'
        )
    return (tune.Holdout if split.k is None else tune.KFold)(**split.given())


def _metric(search: schema.Search, score_fn: Any, predict: Any) -> str | tune.Scorer:
    if search.scorer is None:
        if search.predict is not None:
            raise ConfigError('"search.predict" needs "search.scorer", which scores its values.')
        return search.metric
    if search.mode is None:
        raise ConfigError('"search.scorer" needs "search.mode": "min" or "max".')
    named = "metric" in search.model_fields_set and search.metric != "loss"
    name = search.metric if named else search.scorer.rpartition(":")[2]
    return tune.Scorer(score_fn, search.mode, name, predict)


def _mlflow(settings: schema.MLflow, folder: Path) -> dict[str, Any]:
    options, prefix = settings.given(), "sqlite:///"
    uri = settings.tracking_uri or ""
    if uri.startswith(prefix):
        options["tracking_uri"] = prefix + resolve_path(uri.removeprefix(prefix), folder)
    return options


def flatten_settings(table: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """A nested table as flat settings with dotted names and text values.

    TOML reads `spark.executor.cores = 1` as tables within tables.
    """
    flat: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = str(value).lower() if isinstance(value, bool) else str(value)
    return flat
