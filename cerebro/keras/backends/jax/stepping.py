"""A model's own step as a pure function, which JAX can trace."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp

from cerebro.checks import listed
from cerebro.errors import ConfigError
from cerebro.keras.backends.jax import internals
from cerebro.keras.backends.loops import ModelStep
from cerebro.keras.internals import flat_logs

Changes = dict[int, Any]
"""New arrays, by their variables' places."""


class PureStep:
    """A step as `function(values, batch)`, which gives the logs and the `Changes`.

    `values` has an array for each variable. Keras passes a step only the model's variables. Any
    other that it uses, such as one in a loss's closure, would be compiled in as a constant;
    `discover` makes those arguments too.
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
        self.function = self._jit()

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
        logs, changes = jax.eval_shape(self.function, self.values(), batch)
        return logs, changes

    def _jit(self) -> Any:
        step, state, variables = self._step, self._state, self.variables

        def pure(values: list[Any], batch: Any) -> tuple[dict[str, Any], Changes]:
            with (
                internals.setting_arrays(variables, values),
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
