"""A model together with the way to train it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cerebro.checks import whole_number
from cerebro.errors import ConfigError


@dataclass(kw_only=True, eq=False)
class Estimator:
    """What a builder returns for one trial.

    Args:
        model: A `keras.Model`. One that is compiled needs no optimizer or loss.
        optimizer: As for `model.compile`, like `loss`, `metrics` and `loss_weights`.
        batch_size: Rows in a step. A partition's last batch may be shorter.
        callbacks: Keras callbacks. They see the trial as one `model.fit`.
        custom_objects: Classes and functions that the model, loss or metrics name by a string.
        transformation_fn: Maps a `tf.data.Dataset` of `(inputs, labels)` rows to another. It runs
            in training, in validation and in `transform`.
        on_epoch_end: `fn(model, epoch, logs)`, called after the callbacks; epochs count from 0.
        jit_compile: Compile each step with XLA. It is often faster, and changes rounding.

    >>> def build(params):
    ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    ...     return Estimator(model=model, optimizer=keras.optimizers.Adam(params["lr"]),
    ...                      loss="binary_crossentropy", metrics=["accuracy"])
    """

    model: Any
    optimizer: Any = None
    loss: Any = None
    metrics: Any = None
    batch_size: int = 32
    loss_weights: Any = None
    callbacks: Sequence[Any] | None = None
    custom_objects: Mapping[str, Any] | None = None
    transformation_fn: Callable[[Any], Any] | None = None
    on_epoch_end: Callable[[Any, int, dict[str, Any]], object] | None = None
    jit_compile: bool = False

    def __post_init__(self) -> None:
        import keras

        if not isinstance(self.model, keras.Model):
            raise ConfigError(f"Estimator's model must be a keras.Model; got {self.model!r}.")
        self.batch_size = whole_number("batch_size", self.batch_size)
        self.callbacks = keras.tree.flatten(self.callbacks) if self.callbacks else []
        for callback in self.callbacks:
            if not isinstance(callback, keras.callbacks.Callback):
                raise ConfigError(
                    f"callbacks must hold keras.callbacks.Callback objects; got {callback!r}. "
                    "Pass a plain function as on_epoch_end."
                )
        for name in ("transformation_fn", "on_epoch_end"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise ConfigError(f"{name} must be a function; got {getattr(self, name)!r}.")
        if not isinstance(self.jit_compile, bool):
            raise ConfigError(f"jit_compile must be True or False; got {self.jit_compile!r}.")
        if self.optimizer is None and not self.model.compiled:
            raise ConfigError(
                'Estimator got no optimizer, and the model is not compiled. Pass optimizer="adam" '
                "or another, or call model.compile first."
            )


Builder = Callable[..., Estimator]
