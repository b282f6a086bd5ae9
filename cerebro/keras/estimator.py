"""A model together with the way to train it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from cerebro.checks import one_of
from cerebro.errors import ConfigError
from cerebro.parallel.settings import DataParallel
from cerebro.training.estimator import (
    BaseEstimator,
    LossParts,
    check_common_options,
    check_function,
)


@dataclass(kw_only=True, eq=False)
class Estimator(BaseEstimator):
    """What a builder returns for one trial.

    Args:
        model: A `keras.Model`. One that is compiled needs no optimizer or loss.
        optimizer: As for `model.compile`.
        loss: As for `model.compile`.
        metrics: As for `model.compile`.
        batch_size: Rows in a step. A partition's last batch may be shorter.
        loss_weights: As for `model.compile`.
        callbacks: Keras callbacks. They see the trial as one `model.fit`.
        custom_objects: Classes and functions that the model, loss or metrics name by a string.
        transformation_fn: Maps a `tf.data.Dataset` of `(inputs, labels)` rows to another. It runs
            in training, in validation and in `transform`. It needs Keras's TensorFlow backend.
        augment_fn: As `transformation_fn`, and after it, but in training only. Whatever draws
            random numbers belongs here.
        on_epoch_end: `fn(model, epoch, logs)`, called after the callbacks; epochs count from 0.
        feature_columns: This trial's own, in place of the search's.
        label_columns: Likewise.
        categorical: Features that arrive as int64 codes: a value's place in the training rows'
            vocabulary, from 1, and 0 for any other value.
        standardize: Features that arrive less their training mean, over their deviation.
        truncate: Whether a row that is longer than a fixed input is cut, and not refused.
        row_filter: A `pyarrow.compute.Expression`. The trial trains and is validated on the rows
            for which it is true.
        sample_weight_column: Weights each row's loss, in training and in validation.
        class_weight: A dict from labels to weights of the loss, in training only.
        jit_compile: True compiles each step with XLA, and False none. With None, a search that
            may `fuse` compiles whole loops of training steps, for the kinds of model and table on
            which that pays. It changes only rounding. "auto" does so in any search, but draws
            other dropout masks. On JAX every step is compiled, whichever this is.
        data_parallel: A `DataParallel`, to train on all workers at once instead of hopping.
        cache_frozen: Whether frozen layers at the model's start run once for each row, for all
            trials and epochs. That changes only rounding; False gives the bits of `model.fit`.

    >>> def build(params):
    ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    ...     return Estimator(model=model, optimizer=keras.optimizers.Adam(params["lr"]),
    ...                      loss="binary_crossentropy", metrics=["accuracy"])
    """

    framework: ClassVar[str] = "keras"

    model: Any
    optimizer: Any = None
    loss: Any = None
    metrics: Any = None
    batch_size: int = 32
    loss_weights: Any = None
    callbacks: Sequence[Any] | None = None
    custom_objects: Mapping[str, Any] | None = None
    transformation_fn: Callable[[Any], Any] | None = None
    augment_fn: Callable[[Any], Any] | None = None
    on_epoch_end: Callable[[Any, int, dict[str, Any]], object] | None = None
    feature_columns: Any = None
    label_columns: Any = None
    categorical: Any = None
    standardize: Any = None
    truncate: bool = False
    row_filter: Any = None
    sample_weight_column: str | None = None
    class_weight: Mapping[Any, float] | None = None
    jit_compile: bool | Literal["auto"] | None = None
    data_parallel: DataParallel | None = None
    cache_frozen: bool = True

    def __post_init__(self) -> None:
        import keras

        if not isinstance(self.model, keras.Model):
            raise ConfigError(f"Estimator's model must be a keras.Model; got {self.model!r}.")
        check_common_options(self)
        self.callbacks = keras.tree.flatten(self.callbacks) if self.callbacks else []
        for callback in self.callbacks:
            if not isinstance(callback, keras.callbacks.Callback):
                raise ConfigError(
                    f"callbacks must hold keras.callbacks.Callback objects; got {callback!r}. "
                    "Pass a plain function as on_epoch_end."
                )
        check_function("transformation_fn", self.transformation_fn, "dataset")
        check_function("augment_fn", self.augment_fn, "dataset")
        check_function("on_epoch_end", self.on_epoch_end, "model", "epoch", "logs")
        one_of("cache_frozen", self.cache_frozen, (True, False))
        if not isinstance(self.jit_compile, bool | None) and self.jit_compile != "auto":
            raise ConfigError(
                f'jit_compile must be True, False, "auto" or None; got {self.jit_compile!r}.'
            )
        if self.optimizer is None and not self.model.compiled:
            raise ConfigError(
                'Estimator got no optimizer, and the model is not compiled. Pass optimizer="adam" '
                "or another, or call model.compile first."
            )

    def _loss_parts(self) -> LossParts:
        import keras

        from cerebro.keras.internals import compile_arguments

        compiled = compile_arguments(self.model)
        given = {"loss": self.loss, "loss_weights": self.loss_weights}
        parts = [compiled.get(name) if part is None else part for name, part in given.items()]
        kind, steps = type(self.model), ("compute_loss", "test_step")
        replaced = any(getattr(kind, name) is not getattr(keras.Model, name) for name in steps)
        return LossParts(parts, self.transformation_fn, replaced or parts[0] is None)
