"""The keys of a job. Their values are checked further by the classes that they are given to."""

import re
import reprlib
import typing
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
)
from pydantic_core import PydanticCustomError

from cerebro.checks import listed, suggestion
from cerebro.credentials import hide_credentials
from cerebro.errors import ConfigError
from cerebro.space.tree import MAX_DEPTH

KEYS = {
    "feature_columns": "data.features",
    "label_columns": "data.labels",
    "evaluation_metric": "search.metric",
    "num_epochs": "search.epochs",
    "num_models": "search.models",
    "num_workers": "backend.workers",
    "estimator_gen_fn": "estimator",
    "search_space": "space",
}
"""The arguments in Python whose keys have other names."""

_TABLE, _VALUE = "(table)", "(value)"  # pydantic puts these into the path of a fault

Text = Annotated[str, Field(min_length=1)]
Columns = Annotated[
    list[str] | dict[str, list[str]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


def _as_text(value: Any) -> Any:
    """TOML has dates and times, which JSON lacks."""
    return value.isoformat() if isinstance(value, date) else value


def _sound(value: Any, depth: int = 0) -> Any:
    """`value`, unless it has invalid Unicode or is nested too deep."""
    if isinstance(value, str) and any("\ud800" <= letter <= "\udfff" for letter in value):
        raise PydanticCustomError("text", "Input should hold only valid Unicode")
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise PydanticCustomError("depth", f"Input should be nested at most {MAX_DEPTH} deep")
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            _sound(part, depth + 1)
    return value


# Where a subclass is in the server's OpenAPI schema, its docstring is published there.
class Table(BaseModel):
    """A table of a job, or a request's body. It takes no unknown key, and converts no type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @field_validator("*", mode="before")
    @classmethod
    def _check(cls, value: Any) -> Any:
        return _sound(value)

    def given(self, *left_out: str) -> dict[str, Any]:
        """The keys that the job has, and no others, so that defaults stand in one place."""
        return self.model_dump(exclude_none=True, exclude=set(left_out))


class Split(Table):
    # data.validation as a table: a `Holdout` if it has a fraction, and a `KFold` if it has k.
    fraction: float | None = None
    k: int | None = None
    stratify: Text | None = None
    group: Text | None = None
    time: Text | None = None


class Data(Table):
    # [data]: the rows, and their columns.
    path: Text | None = None
    features: Columns = ["features"]
    labels: Columns = ["label"]
    validation: Annotated[
        Annotated[Split, Tag(_TABLE)] | Annotated[float | str | None, Tag(_VALUE)],
        Discriminator(lambda value: _TABLE if isinstance(value, dict | Split) else _VALUE),
    ] = None
    validation_data: Text | None = None
    missing: float | str | dict[str, float | str] | None = None
    format: Literal["csv", "delta", "images"] | None = None
    sep: Text | None = None
    encoding: Text | None = None
    decimal: Literal[".", ","] | None = None
    dayfirst: bool | None = None
    names: list[str] | None = None
    version: int | None = None
    timestamp: Annotated[Text | None, BeforeValidator(_as_text)] = None


class Search(Table):
    # [search]: the method of searching, and its arguments.
    method: Literal["grid", "random", "asha", "tpe", "pbt"]
    epochs: int = Field(ge=1)
    models: int | None = Field(default=None, ge=1)
    metric: Text = "loss"
    scorer: Text | None = None
    predict: Text | None = None
    keep: Literal["last", "best"] | None = None
    warm_start: Text | None = None
    epochs_per_pass: int | None = None
    fuse: Literal["auto", False] | None = None
    keep_models: int | None = Field(default=None, ge=1)
    overwrite: bool | None = None
    mode: Literal["min", "max"] | None = None
    seed: int | None = None
    shuffle: bool | Literal["never"] | None = None
    max_retries: int | None = None
    time_budget_s: float | None = None
    hop_timeout_s: float | None = None
    visit_order: Literal["dynamic", "fixed"] | None = None
    checkpoint_every: Literal["hop", "epoch"] | None = None
    tensorboard: bool | None = None
    parallelism: int | None = None
    min_epochs: int | None = None
    reduction_factor: int | None = None
    brackets: int | None = None
    sampler: Literal["random", "tpe", "model"] | None = None
    perturbation_interval: int | None = None
    quantile_fraction: float | None = None
    resample_probability: float | None = None


class Backend(Table):
    # [backend]: where the workers run, and how they read.
    kind: Literal["local", "spark", "dask"] = "local"
    workers: int | None = Field(default=None, ge=1)
    address: Text | None = None
    master: Text | None = None
    conf: dict[str, Any] | None = None
    nics: list[str] | None = None
    reader: Literal["arrow", "petastorm"] | None = None
    prefetch: int | None = None
    num_data_readers: int | None = None
    memory_cache_gb: float | None = None
    disk_cache_size_gb: float | None = None
    data_readers_pool_type: Literal["thread", "process"] | None = None
    start_timeout: float | None = None
    heartbeat_timeout: float | None = None


class MLflow(Table):
    # [mlflow]: the arguments of an `MLflowLogger`.
    tracking_uri: Text | None = None
    experiment: Text | None = None
    log_model: bool | None = None
    registered_model_name: Text | None = None
    flush_timeout_s: float | None = None


class Order(Table):
    """A job less its store, as the server takes it."""

    name: str | None = None
    estimator: str
    data: Data
    search: Search
    space: dict[str, Any] = {}
    backend: Backend = Backend()
    mlflow: MLflow | None = None


class Job(Order):
    """A whole job, as a job file has it."""

    store: Text


class _Abridged(reprlib.Repr):
    """Shows a value in a message, without its credentials. A long text keeps only its ends."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(hide_credentials(x), level)

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        """Leave out a table's content, since any of its settings may be secret."""
        return "{...}"


def parse(content: Any) -> Job:
    try:
        return Job.model_validate(content)
    except ValidationError as error:
        raise ConfigError(explain_faults(error.errors(), Job)) from None


def explain_faults(faults: Sequence[Any], top: type[Table]) -> str:
    """The most telling of pydantic's faults in `top`, as a sentence that names its key."""
    # A misspelt key also leaves the right one missing, and is the better thing to say.
    fault = min(faults, key=lambda fault: fault["type"] != "extra_forbidden")
    table, path = top, list[str]()
    keys = [str(key) for key in fault["loc"] if key not in (_TABLE, _VALUE)]
    for key in keys:
        path.append(key)
        inner = _inner(table, key)
        if inner is None or len(path) == len(keys):
            break
        table = inner
    key, name, got = path[-1], ".".join(path), _Abridged().repr(fault["input"])
    if fault["type"] == "extra_forbidden":
        homes = [t for t in top.model_fields if (i := _inner(top, t)) and key in i.model_fields]
        hint = f" It belongs under [{homes[0]}]." if homes else suggestion(key, table.model_fields)
        if key in KEYS:
            hint = f' Write "{KEYS[key]}".'
        elif key in top.model_fields:
            hint = " It belongs at the top, before any table."
        return f'Unknown key "{name}".{hint} The keys there are {listed(table.model_fields)}.'
    if fault["type"] == "missing":
        return f'The key "{name}" is missing.'
    if fault["type"] == "model_type":
        return f'"{name}" must be a table; got {got}.'
    return f'"{name}" {re.sub("^[A-Za-z]+ should", "must", fault["msg"])}; got {got}.'


def _inner(table: type[Table], key: str) -> type[Table] | None:
    """The kind of table under `key`, or None if that is no table."""
    field = table.model_fields.get(key)
    kinds = (field.annotation, *typing.get_args(field.annotation)) if field else ()
    kinds += tuple(inner for kind in kinds for inner in typing.get_args(kind))
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, Table)), None)
