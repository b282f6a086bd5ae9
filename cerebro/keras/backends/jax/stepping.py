"""A model's own step as a pure function, which JAX can trace."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp

from cerebro.checks import listed
from cerebro.errors import ConfigError
from cerebro.keras.backends.jax import internals
from cerebro.keras.backends.loops import ModelStep
from cerebro.keras.backends.numbers import Number, Usage
from cerebro.keras.internals import flat_logs

Changes = dict[int, Any]
"""New arrays, by their variables' places."""


class _ArrayNumber(Number):
    """A `Number` that JAX converts to one of the step's inputs."""

    __slots__ = ()

    @property
    def dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(self.kind)

    @property
    def weak_type(self) -> bool:
        return self.kind is float

    def __jax_array__(self) -> Any:
        place = self.claim_input()
        if place is None:
            return jnp.asarray(self.reveal())
        return self.source[place] if self.weak_type else self.source[place].astype(self.dtype)

    def meet(self, tensor: Any) -> Any:
        return self.__jax_array__() if isinstance(tensor, jax.Array) else self.reveal()


# JAX's own compiled functions take no object but an array or a nest of arrays.
jax.tree_util.register_pytree_node(
    _ArrayNumber, lambda number: ([number.__jax_array__()], None), lambda _, leaves: leaves[0]
)


class PureStep:
    """A step as `function(values, inputs, batch)`, which gives the logs and the `Changes`.

    `values` has an array for each variable. Keras passes a step only the model's variables. Any
    other that it uses, such as one in a loss's closure, would be compiled in as a constant;
    `discover` makes those arguments too. `inputs` are the floats that its `usage` fills in.
    """

    def __init__(self, step: ModelStep) -> None:
        model = step.model
        self._step = step
        self._state = [model.trainable_variables, model.non_trainable_variables]
        if step.name == "train_step":
            self._state.append(list(model.optimizer.variables))
        self._state.append(model.metrics_variables)
        self.variables = list({id(v): v for group in self._state for v in group}.values())
        self.extra_variables: list[Any] = []
        self.numbers, self.usage = step.numbers.values, Usage()
        self.function = self._jit()

    def fill_inputs(self, usage: Usage) -> list[float]:
        return usage.fill(self.numbers) if self.numbers else []

    def values(self) -> list[Any]:
        return [internals.get_array(variable) for variable in self.variables]

    def discover(self, batch: Any) -> tuple[dict[str, Any], Changes]:
        """Traces the step, and gives the shapes of its results."""
        with internals.variables_beyond(self.variables) as self.extra_variables:
            results = self._shapes(batch)
        if not self.extra_variables:
            return results
        if made := [v.path for v in self.extra_variables if internals.get_array(v) is None]:
            raise ConfigError(
                f"{self._step.name} makes the variables {listed(made, 5)}, which a step on JAX "
                "cannot do. Build that layer, metric or optimizer in the builder."
            )
        self.variables += self.extra_variables
        self.function = self._jit()
        return self._shapes(batch)

    def _shapes(self, batch: Any) -> tuple[dict[str, Any], Changes]:
        logs, changes = jax.eval_shape(
            self.function, self.values(), self.fill_inputs(self.usage), batch
        )
        return logs, changes

    def _jit(self) -> Any:
        step, state, variables, usage = self._step, self._state, self.variables, self.usage

        def pure(
            values: list[Any], inputs: list[Any], batch: Any
        ) -> tuple[dict[str, Any], Changes]:
            with (
                internals.setting_arrays(variables, values),
                step.numbers.traced(_ArrayNumber, usage, inputs),
                step.totals(batch) as totals,
                step.scope(batch),
            ):
                given = tuple([internals.get_array(v) for v in group] for group in state)
                data = step.adjusted(batch) if step.adjusted else batch
                logs, returned = getattr(step.model, step.name)(given, data)
                new = {id(v): internals.get_array(v) for v in variables}
            old = dict(zip(new, values, strict=True))
            for group, arrays in zip(state, returned, strict=True):
                for variable, array in zip(group, arrays, strict=True):
                    if array is not old[id(variable)]:
                        new[id(variable)] = array
            changes = {
                place: jnp.asarray(new[key], old[key].dtype)
                for place, key in enumerate(new)
                if new[key] is not old[key]
            }
            logs = flat_logs(logs) | totals
            # JAX would sort a plain dict's keys.
            return OrderedDict((k, jnp.asarray(v)) for k, v in logs.items()), changes

        return jax.jit(pure)
