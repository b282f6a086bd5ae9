"""Compiling a builder's model, and the scopes in which Keras runs for Cerebro."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from cerebro.errors import ConfigError
from cerebro.keras import backends, internals
from cerebro.keras.estimator import Estimator


def compile_model(estimator: Estimator) -> Estimator:
    """The Estimator, with its model compiled. It refuses one that cannot be trained here."""
    backend, model = backends.current(), estimator.model
    if estimator.jit_compile is None and model.compiled and not internals.has_default_jit(model):
        estimator.jit_compile = False
    _compile(estimator)
    if model.run_eagerly:
        raise ConfigError(
            "The model was compiled with run_eagerly=True, but Cerebro trains in a traced graph. "
            f"Remove it, and wrap code that needs Python values in {backend.python_call}."
        )
    backend.check(estimator)
    return estimator


@contextmanager
def contained() -> Iterator[None]:
    """Within this, building a model neither reseeds the process nor uses up its layers' names."""
    with internals.keeping_callers_state(), backends.current().contained(), quiet_tracing():
        yield


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Hides TensorFlow's warning of retracing, which one trace of each of several models draws."""

    def wanted(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in record.getMessage()

    logging.getLogger("tensorflow").addFilter(wanted)
    try:
        yield
    finally:
        logging.getLogger("tensorflow").removeFilter(wanted)


def custom_scope(estimator: Estimator) -> Any:
    """A scope in which Keras knows the Estimator's `custom_objects`.

    A model may deserialize a part of itself long after the builder has returned.
    """
    return keras.saving.custom_object_scope(dict(estimator.custom_objects or {}))


def _compile(estimator: Estimator) -> None:
    """Compiles the Estimator's model.

    What the Estimator gives replaces that part, and only that part, of an earlier compile.
    """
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
        jit = backends.current().jit_compile(estimator.jit_compile is True)
        earlier = internals.compile_arguments(model) or {"jit_compile": jit}
        with custom_scope(estimator):
            try:
                model.compile(**{**earlier, **given})
            except ValueError as error:
                raise ConfigError(f"The Estimator's model cannot be compiled: {error}") from error
