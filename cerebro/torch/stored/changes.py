"""What training has changed in a model beside its weights, such as a counter or a new layer."""

from typing import Any

import numpy as np
import torch

from cerebro.models import arrays
from cerebro.torch import internals
from cerebro.torch.estimator import Estimator, list_optimizers
from cerebro.torch.state.objects import TorchState
from cerebro.torch.state.weights import Weights


def is_no_mode(holder: Any, key: Any, entry: Any) -> bool:
    """The `Selection` that leaves out what the training loop itself sets on modules."""
    return type(key) is not str or key not in ("training", "stop_training")


def dump_changes(estimator: Estimator, weights: Weights, state: TorchState) -> bytes | None:
    """Gives the changes of all that prediction reaches, less the globals of the user's modules."""
    internals.remove_capturing_hooks(estimator.model)
    roots = [estimator.model, estimator.collate_fn, weights.modules, weights.tensors()]
    within = state.reach(roots, shunned=[estimator, *list_optimizers(estimator)])
    saved = state.save(within, is_no_mode)
    if saved.is_empty:
        return None
    return arrays.dumps({"content": [np.frombuffer(saved.content, "u1")], "arrays": saved.arrays})


def apply_changes(
    estimator: Estimator, weights: Weights, file: bytes, trusted: bool, with_rows: bool
) -> None:
    """Makes the changes in a fresh build. New weights are left empty.

    Without `with_rows`, it leaves out each new tensor or array that is no weight, since that may
    be what the model has kept of some rows.
    """
    state, groups = TorchState(estimator, weights), arrays.loads(file)
    built = set(map(id, state.objects))
    tables = {
        id(table) for module in weights.modules for table in internals.list_tables(module)[1:]
    }

    def holds_no_rows(holder: Any, _: Any, entry: Any) -> bool:
        if id(holder) in tables or isinstance(holder, torch.Tensor | np.ndarray):
            return True
        new = [each for each in state.reach([entry]) if id(each) not in built]
        return not any(type(each) in (torch.Tensor, np.ndarray) for each in new)

    content, selection = groups["content"][0].tobytes(), None if with_rows else holds_no_rows
    state.load(content, groups.get("arrays", []), selection=selection, trusted=trusted)
    weights.look_again()
