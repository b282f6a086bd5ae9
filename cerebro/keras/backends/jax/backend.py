"""Keras on JAX, whose steps are pure: Keras's variables hold the arrays between calls."""

import hashlib
import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError, DataError
from cerebro.keras.backends.base import KerasBackend, Transformation
from cerebro.keras.backends.jax import internals, predicting
from cerebro.keras.backends.jax.loop import ScanLoop, take
from cerebro.keras.backends.loops import Loop, ModelStep
from cerebro.keras.estimator import Estimator
from cerebro.keras.internals import all_layers
from cerebro.models.signature import Signature
from cerebro.usercode.surroundings import Setting

_NEEDS_TENSORFLOW = "needs TensorFlow, and Keras's backend is jax. Set KERAS_BACKEND=tensorflow"


@dataclass(frozen=True)
class _Spec:
    """The shape and type of a wire's batches."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


class JaxBackend(KerasBackend):
    """The `KerasBackend` for JAX. It has no strings and no `transformation_fn`."""

    name = "jax"
    python_call = "jax.pure_callback"
    keeps_rnn_states = False
    numbers_pass_for_floats = False
    variable_types = (keras.Variable,)

    def contained(self) -> AbstractContextManager[None]:
        return internals.hiding_tensorflow()

    def global_settings(self) -> dict[str, Setting]:
        return {
            name: Setting(partial(getattr, jax.config, name), partial(jax.config.update, name))
            for name in ("jax_default_matmul_precision", "jax_enable_x64", "jax_debug_nans")
        }

    def jit_compile(self, asked: bool) -> bool | str:
        """Chooses "auto": on JAX, False means running eagerly, which a stored model would keep."""
        return "auto"

    def find_gpu_fault(self) -> str | None:
        if jax.default_backend() != "cpu":
            return None
        return 'JAX finds no GPU. Install CUDA for it, as with pip install "jax[cuda13]".'

    def check(self, estimator: Estimator) -> None:
        model = estimator.model
        if estimator.transformation_fn or estimator.augment_fn:
            raise _no_datasets()
        if any(isinstance(c, keras.callbacks.TensorBoard) for c in estimator.callbacks or ()):
            raise ConfigError(
                f"keras.callbacks.TensorBoard {_NEEDS_TENSORFLOW}, or remove the callback: the "
                "search writes each trial's curves to runs/logs/ in the store."
            )
        for name in ("train_step", "test_step", "predict_step"):
            _check_stateless(model, name)
        if keras.config.is_nnx_enabled():
            raise ConfigError("Cerebro cannot train with NNX on. Set KERAS_NNX_ENABLED=false.")
        dtypes = {keras.config.floatx(), *(layer.variable_dtype for layer in all_layers(model))}
        if "float64" in dtypes and _dtype("float64") != "float64":
            raise ConfigError(
                "The model uses float64, but JAX would compute in float32. Use float32, or set "
                "KERAS_BACKEND=tensorflow."
            )
        if not model.jit_compile:
            warnings.warn(
                "The model was compiled with jit_compile=False, or has a layer that turns it off. "
                "On JAX, Cerebro compiles every step with XLA all the same.",
                stacklevel=1,
            )

    def check_wires(self, wires: Sequence[Wire]) -> None:
        if text := [name for wire in wires if wire.dtype == "string" for name in wire.columns]:
            raise ConfigError(
                f"A string input, as for {listed(text)}, {_NEEDS_TENSORFLOW}, or turn the text "
                "into numbers before the search."
            )

    def transformation(
        self, function: Callable[[Any], Any], signature: Signature
    ) -> Transformation:
        raise _no_datasets()

    def read(self, variables: Sequence[Any]) -> list[Array]:
        """The values as copies, since JAX's own arrays may not be written to."""
        return [np.array(a) for a in jax.device_get([internals.get_array(v) for v in variables])]

    def assign(self, variable: Any, value: Array) -> None:
        dtype = internals.get_array(variable).dtype
        if dtype == jnp.bfloat16 and value.dtype == "uint16":
            value = value.view(dtype)
        # A copy, since on a CPU JAX may go on using the caller's memory.
        internals.set_array(variable, jax.device_put(np.array(value, dtype)))

    def get_tensor(self, variable: Any) -> Any:
        return internals.get_array(variable)

    def use_tensor(self, variable: Any, tensor: Any) -> None:
        internals.set_array(variable, tensor)

    def peek(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def same_values(self, one: Any, other: Any) -> bool:
        return one is other

    def digest_program(
        self, function: Callable[[Any, Any], Any], weights: Sequence[Any], wires: Sequence[Wire]
    ) -> bytes | None:
        values = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights]
        batches = [jax.ShapeDtypeStruct((3, *wire.shape), _dtype(wire.dtype)) for wire in wires]
        with internals.variables_beyond(weights) as others:
            text = jax.jit(function).lower(values, batches).as_text()
        return None if others or "callback" in text else hashlib.sha256(text.encode()).digest()

    def item_size(self, variable: Any) -> int:
        return int(internals.get_array(variable).dtype.itemsize)

    def words_for(self, value: Any) -> tuple[Any, ...] | None:
        return (value,) if isinstance(value, _Spec) else None

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)

    def batch_spec(self, wire: Wire) -> Any:
        return _Spec((None, *wire.shape), _dtype(wire.dtype))

    def checked(self, arrays: Sequence[Array], wires: Sequence[Wire]) -> list[Array]:
        return [_narrow(array, wire) for array, wire in zip(arrays, wires, strict=True)]

    def tensors(self, arrays: Sequence[Array], wires: Sequence[Wire]) -> list[Any]:
        return self.checked(arrays, wires)

    def take(self, rows: Any, indices: Array) -> Any:
        return take(rows, indices)

    def builds_before_tracing(self, model: Any) -> bool:
        return True

    def loop(self, step: ModelStep) -> Loop:
        return ScanLoop(step)

    def respond(self, model: Any, inputs: Any) -> Any:
        return predicting.respond(model, inputs)

    def predicting(self, model: Any) -> Callable[[Any], list[Array]]:
        return predicting.predicting(model)

    def in_tensorflow(self, model: Any, signature: Signature) -> Callable[[Any], Any]:
        from cerebro.keras.backends.jax.converting import in_tensorflow  # which loads TensorFlow

        return in_tensorflow(model, signature)


BACKEND = JaxBackend()


def _no_datasets() -> ConfigError:
    return ConfigError(
        f"augment_fn or transformation_fn maps a tf.data.Dataset, so it {_NEEDS_TENSORFLOW}, or do "
        "its work in the model's first layers."
    )


def _check_stateless(model: Any, name: str) -> None:
    signature = inspect.signature(getattr(model, name))
    try:
        signature.bind("state", "data")
    except TypeError:
        raise ConfigError(
            f"{type(model).__name__}.{name} takes {signature}, but on JAX Keras passes it (state, "
            "data). Write it in that form, or set KERAS_BACKEND=tensorflow."
        ) from None


def _dtype(name: str) -> np.dtype[Any]:
    """The type that JAX uses for this one. It has no 64-bit types unless it is told to."""
    dtype: np.dtype[Any] = jax.dtypes.canonicalize_dtype(jnp.dtype(name))
    return dtype


def _narrow(array: Array, wire: Wire) -> Array:
    dtype = _dtype(wire.dtype)
    if dtype.kind in "iu" and dtype != array.dtype and array.size:
        low, high = array.min(), array.max()
        if low < np.iinfo(dtype).min or high > np.iinfo(dtype).max:
            raise DataError(
                f"The values in {listed(wire.columns)} run from {low} to {high}, but JAX computes "
                f"in {dtype}, which cannot hold them. Renumber them, or set "
                "KERAS_BACKEND=tensorflow."
            )
    return array.astype(dtype, copy=False)
