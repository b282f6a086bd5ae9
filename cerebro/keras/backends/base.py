"""What Cerebro asks of one of Keras's backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.keras.backends.loops import Loop, ModelStep
from cerebro.keras.estimator import Estimator
from cerebro.models.signature import Signature
from cerebro.usercode.surroundings import Setting

if TYPE_CHECKING:
    from cerebro.keras.backends.tensorflow.transformation import Transformation as Transformation
else:
    Transformation = Any  # importing the class would load TensorFlow


class KerasBackend(ABC):
    """All that differs between Keras on TensorFlow and on JAX.

    A "variable" here is what `internals.raw` gives: the object that holds the value.
    """

    name: str
    python_call: str
    """The function that runs Python code from within a traced step."""
    keeps_rnn_states = True
    """Whether Keras's compiled steps leave a stateful RNN its new state."""
    numbers_pass_for_floats = True
    """Whether a user's own code may be given a `Number` in place of a float."""
    variable_types: tuple[type, ...]
    shared_types: tuple[type, ...] = ()
    """Others of its objects that a builder makes, and that cannot be pickled."""

    @abstractmethod
    def contained(self) -> AbstractContextManager[None]:
        """Within this, Keras leaves the libraries under it as the rest of the process has them."""

    @abstractmethod
    def global_settings(self) -> dict[str, Setting]:
        """The library's process-wide settings, of which each trial has its own."""

    @abstractmethod
    def jit_compile(self, asked: bool) -> bool | str:
        """Chooses what to compile a model with, for an Estimator's `jit_compile`."""

    @abstractmethod
    def find_gpu_fault(self) -> str | None:
        """As `Framework.find_gpu_fault`."""

    def may_choose_xla(self) -> bool:
        """Whether steps run without XLA unless it is chosen, on a device where that may pay."""
        return False

    def check(self, estimator: Estimator) -> None:  # noqa: B027
        """Refuses a compiled Estimator that cannot be trained here."""

    def check_wires(self, wires: Sequence[Wire]) -> None:  # noqa: B027
        """Refuses tensors of a type that the backend lacks."""

    @abstractmethod
    def transformation(
        self, function: Callable[[Any], Any], signature: Signature
    ) -> Transformation: ...

    @abstractmethod
    def read(self, variables: Sequence[Any]) -> list[Array]: ...

    @abstractmethod
    def assign(self, variable: Any, value: Array) -> None:
        """Sets a variable. A stored bfloat16 comes as uint16."""

    @abstractmethod
    def get_tensor(self, variable: Any) -> Any:
        """Returns a variable's value, uncopied. Later changes leave that as it is."""

    @abstractmethod
    def use_tensor(self, variable: Any, tensor: Any) -> None:
        """Sets a variable, with no copy."""

    @abstractmethod
    def peek(self, tensor: Any) -> Array:
        """Returns a tensor's values, which must not be written to. A CPU's are not copied."""

    @abstractmethod
    def same_values(self, one: Any, other: Any) -> bool:
        """True only if two tensors are certain to be equal. It copies neither to the host."""

    @abstractmethod
    def digest_program(
        self, function: Callable[[Any, Any], Any], weights: Sequence[Any], wires: Sequence[Wire]
    ) -> bytes | None:
        """A digest of what `function(values of weights, batches of wires)` traces to.

        None if that has a side effect, draws from a generator, or reads another variable.
        """

    @abstractmethod
    def item_size(self, variable: Any) -> int: ...

    @abstractmethod
    def words_for(self, value: Any) -> tuple[Any, ...] | None:
        """All that a trace can tell of one of the backend's own objects; None if that is unsure."""

    @abstractmethod
    def is_tensor(self, value: Any) -> bool:
        """Whether it is a tensor with a value, which NumPy can read."""

    @abstractmethod
    def batch_spec(self, wire: Wire) -> Any:
        """The spec of a wire's batches: a `shape` that starts with None, and a `dtype`."""

    def checked(self, arrays: Sequence[Array], wires: Sequence[Wire]) -> list[Array]:
        """The arrays in types that the backend has, if those can hold the values."""
        return list(arrays)

    @abstractmethod
    def tensors(self, arrays: Sequence[Array], wires: Sequence[Wire]) -> list[Any]:
        """The arrays as a loop takes them, and still in the host's memory."""

    @abstractmethod
    def take(self, rows: Any, indices: Array) -> Any:
        """Takes the rows at `indices` from a nest of `tensors`."""

    @abstractmethod
    def builds_before_tracing(self, model: Any) -> bool:
        """Whether Keras's symbolic build must make the variables; if not, the trace does."""

    @abstractmethod
    def loop(self, step: ModelStep) -> Loop: ...

    def traced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A quicker form of a function of tensors, if there is one that can update variables."""
        return function

    @abstractmethod
    def respond(self, model: Any, inputs: Any) -> Any:
        """The outputs for one batch of arrays, with nothing compiled. It builds a new model."""

    @abstractmethod
    def predicting(self, model: Any) -> Callable[[Any], list[Array]]:
        """A compiled function from a batch of arrays, of any length, to the flat outputs."""

    @abstractmethod
    def in_tensorflow(self, model: Any, signature: Signature) -> Callable[[Any], Any]:
        """A function from a batch of inputs to the outputs, for a TensorFlow graph to call."""
