"""What Keras's own steps need to score a model: a `call`, a loss, and labels for that."""

from collections.abc import Callable
from typing import Any

import keras

from cerebro.errors import ConfigError
from cerebro.keras import internals
from cerebro.keras.inputs.ports import has_call
from cerebro.models.labels import no_labels_error
from cerebro.models.signature import Signature


def check_scorable(
    model: Any, signature: Signature, batch: Any, first_inputs: Callable[[], Any]
) -> None:
    """Refuses a model that one of Keras's own steps could not score. `batch` is a nest of specs."""
    trains, tests = (internals.has_own(model, step) for step in ("train_step", "test_step"))
    if tests and not trains and not has_call(model):
        raise no_test_step_error(model, "it has no call method")
    if not (trains or tests) or not internals.has_own(model, "compute_loss"):
        return
    if internals.compiled_parts(model)[0] is None and not _adds_loss(model, first_inputs(), trains):
        if not trains:
            raise no_test_step_error(model, "it has no compiled loss")
        raise ConfigError('The Estimator has no loss. Pass one, as in loss="mse".')
    is_labelled = signature.labels is not None or (signature.transformed and type(batch) is tuple)
    if trains and not is_labelled and any(output.task != "other" for output in signature.outputs):
        exception = "a model with its own train_step or compute_loss, or with add_loss alone,"
        raise no_labels_error(signature, exception)


def no_test_step_error(model: Any, why: str) -> ConfigError:
    return ConfigError(
        f"{type(model).__name__} has its own train_step but no test_step, and Keras's own cannot "
        f"validate it ({why}). Trials are ranked by validation, so add a test_step: as train_step, "
        "but with no update of the weights."
    )


def _adds_loss(model: Any, inputs: Any, training: bool) -> bool:
    """Whether the model has a regularizer, or calls `add_loss`. It changes no variable."""
    if inputs is None:  # a function has left none of the first rows
        return True
    with keras.StatelessScope(collect_losses=True) as scope:
        model(inputs, training=training)
    return bool(scope.losses) or any(weight.regularizer for weight in model.weights)
