"""Giving a new Keras trial the state in a checkpoint of format 1 or 2.

Its sidecar has a log of edits to the model, and a pickle of the callbacks' attributes.
"""

from types import FunctionType, ModuleType
from typing import Any

import keras

from cerebro.keras import backends, internals, variables
from cerebro.keras.estimator import Estimator
from cerebro.keras.hooks.edits import apply_flags
from cerebro.keras.hooks.state import VARIABLES
from cerebro.keras.optimizers import list_optimizers
from cerebro.keras.trial_model import KerasTrialModel
from cerebro.models.arrays import Values
from cerebro.storage.migrations.shared_objects import SharedObjects
from cerebro.training.sidecar import Extras

_PARTS = (keras.Regularizer, keras.constraints.Constraint, keras.Loss)
_OWNERS = (keras.Layer, keras.metrics.Metric)


def restore(trial: KerasTrialModel, extras: Extras, values: Values) -> None:
    """Makes the changes as the trial's own hooks would, and then assigns the variables."""
    model, callbacks = trial.native, trial.callbacks.members
    shared = _NumberedObjects(model, callbacks[:-1])  # the last is the model's History
    shared.frozen = trial.frozen
    with trial.editing():
        for edit in extras["edits"]:
            _apply(model, *shared.loads(edit))
        if extras["callbacks"] is not None:
            attributes, cells = shared.loads(extras["callbacks"])
            for callback, state in zip(callbacks, attributes, strict=True):
                vars(callback).update(state | {"params": callback.params})
            shared.fill_cells(cells)
    held = [each for each in shared.found if isinstance(each, VARIABLES)]
    held += [v for each in shared.found if isinstance(each, _OWNERS) for v in each.variables]
    variables.assign(trial.steps.variables(held)["others"], values.get("others", []))
    present, own = trial.capture()
    kept = {name: extras[name] for name in ("metrics", "waiting") if name in extras}
    trial.restore(present | kept, values | {name: own[name] for name in ("others", "arrays")})


class _NumberedObjects(SharedObjects):
    """The objects that the pickles know by number. An optimizer goes by its place in the model."""

    made_by_builder = (
        *(*VARIABLES, *_OWNERS, *backends.current().shared_types),
        *(keras.KerasTensor, keras.optimizers.Optimizer, Estimator, FunctionType, ModuleType, type),
    )

    def __init__(self, model: Any, callbacks: list[Any]) -> None:
        self._model = model
        known = *internals.all_layers(model), *model.variables, *model.metrics, *callbacks
        super().__init__(
            known, [x for each in callbacks for x in (type(each), *vars(each).values())]
        )

    def _find(self, key: tuple[str, Any]) -> Any:
        return list_optimizers(self._model)[key[1]] if key[0] == "optimizer" else super()._find(key)


def _apply(model: Any, kind: str, detail: Any) -> None:
    if kind == "compile":
        model.compile(*detail[0], **detail[1])
    elif kind == "set":
        number, name, value = detail
        setattr(_list_holders(model)[number], name, value)
    elif kind == "optimizer":
        number, name, optimizer_class, config = detail
        setattr(_list_holders(model)[number], name, optimizer_class.from_config(config))
    else:
        apply_flags(model, detail)


def _list_holders(model: Any) -> list[Any]:
    """Lists the objects whose settings an edit may name, by their place in this list."""
    owners = [*internals.all_layers(model), *model.weights]
    attributes = [value for owner in owners for value in vars(owner).values()]
    attributes += keras.tree.flatten(model.loss if model.compiled else [])
    parts = [value for value in attributes if isinstance(value, _PARTS)]
    return [*owners, *list_optimizers(model), *parts]
