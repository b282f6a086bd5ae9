"""Calling the user's builder, the same way in every process."""

from typing import Any

import keras

from cerebro.data.summary import Summary
from cerebro.errors import ConfigError
from cerebro.keras import engines, internals
from cerebro.keras.estimator import Builder, Estimator, extras_of
from cerebro.seeds import derive_seed


def build(
    builder: Builder, params: dict[str, Any], seed: int, trial: int, summary: Summary
) -> Estimator:
    """The builder's Estimator, with its model compiled."""
    engine = engines.current()
    internals.start_afresh(derive_seed(seed, "build", trial))
    extras = {"summary": summary, "trial_id": trial}
    try:
        estimator: Any = builder(params, **{name: extras[name] for name in extras_of(builder)})
    except ImportError as error:
        if "requires TensorFlow" not in str(error):
            raise
        raise ConfigError(
            f"{str(error).partition('. ')[0]}, and Keras's backend is {engine.name}. Set "
            "KERAS_BACKEND=tensorflow, or turn the column into numbers before the search."
        ) from error
    if not isinstance(estimator, Estimator):
        raise ConfigError(
            f"The builder returned {type(estimator).__name__} for {params!r}, but it must return a "
            "cerebro.keras.Estimator. End it with: "
            "return Estimator(model=model, optimizer=..., loss=...)"
        )
    _compile(estimator)
    if estimator.model.run_eagerly:
        raise ConfigError(
            "The model was compiled with run_eagerly=True, but Cerebro trains in a traced graph. "
            f"Remove it, and wrap code that needs Python values in {engine.python_call}."
        )
    engine.check(estimator)
    return estimator


def custom_scope(estimator: Estimator) -> Any:
    """A model may deserialize a part of itself long after the builder has returned."""
    return keras.saving.custom_object_scope(dict(estimator.custom_objects or {}))


def _compile(estimator: Estimator) -> None:
    """What the Estimator gives replaces that part, and only that part, of an earlier compile."""
    model = estimator.model
    metrics = estimator.metrics
    given = {
        "optimizer": estimator.optimizer,
        "loss": estimator.loss,
        "loss_weights": estimator.loss_weights,
        "metrics": metrics if isinstance(metrics, list | tuple | dict | None) else [metrics],
    }
    named = estimator.custom_objects or {}
    given = {
        name: keras.tree.map_structure(lambda v: named.get(v, v) if type(v) is str else v, value)
        for name, value in given.items()
        if value is not None
    }
    if given:
        jit = engines.current().jit_compile(estimator.jit_compile)
        earlier = internals.compile_arguments(model) or {"jit_compile": jit}
        with custom_scope(estimator):
            try:
                model.compile(**{**earlier, **given})
            except ValueError as error:
                raise ConfigError(f"The Estimator's model cannot be compiled: {error}") from error
