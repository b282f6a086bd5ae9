"""A model's optimizers, and keeping their state when the trainable variables change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from cerebro.keras import internals


def list_optimizers(model: Any) -> list[Any]:
    """The compiled optimizer, those that a custom `train_step` keeps, and those that these wrap."""
    found: dict[int, Any] = {}
    holders = [model]
    for holder in holders:
        for _, value in sorted(vars(holder).items()):
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, keras.optimizers.Optimizer) and id(item) not in found:
                    found[id(item)] = item
                    holders.append(item)
    return list(found.values())


@contextmanager
def rebuilding(optimizers: list[Any]) -> Iterator[None]:
    """Unbuilds the optimizers. Once the body has built them again, their state is copied over.

    They are rebuilt in place, so that callbacks which hold one still hold the right one.
    """
    before = [(optimizer, _slots(optimizer)) for optimizer in optimizers if optimizer.built]
    for optimizer, _ in before:
        internals.unbuild(optimizer)
    yield
    for optimizer, old in before:
        if not optimizer.built:  # nothing is left for it to train
            optimizer.build([])
        averaged = zip(
            internals.list_served_variables(optimizer),
            internals.moving_averages(optimizer),
            strict=False,
        )
        for variable, average in averaged:  # a thawed variable's average starts at its value
            average.assign(variable)
        new = _slots(optimizer)
        for key, variable in old.items():
            if new.get(key) is not variable:
                internals.drop_variable(optimizer, variable)
                if key in new:
                    new[key].assign(variable)


def _slots(optimizer: Any) -> dict[tuple[str, object], Any]:
    """The optimizer's own variables, by attribute and by the model's variable that each serves."""
    own = {id(variable) for variable in optimizer.variables}
    served = [id(variable) for variable in internals.list_served_variables(optimizer)]
    slots: dict[tuple[str, object], Any] = {}
    for name, value in vars(optimizer).items():
        items: Any = [(None, value)]
        if isinstance(value, dict):
            items = value.items()
        elif isinstance(value, list) and name != "_variables":
            items = zip(served, value, strict=False)
        slots.update({(name, key): item for key, item in items if id(item) in own})
    return slots
