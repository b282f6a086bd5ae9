"""Trying a trial on its first real rows, to name the mistakes that training would meet or hide."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError, DataError
from cerebro.layout import Split
from cerebro.models.labels import no_labels_error
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.binding import Sample, find_task, pick_rows
from cerebro.torch.columns import tokens
from cerebro.torch.columns.collate_check import CollateCheck
from cerebro.torch.columns.comparing import moves_rows, rotate
from cerebro.torch.columns.padding import Padding
from cerebro.torch.estimator import Estimator, scores_itself
from cerebro.torch.internals import is_batch_norm
from cerebro.torch.memory import raise_if_explained
from cerebro.torch.metrics import Metrics
from cerebro.torch.objective import Objective, no_broadcasting
from cerebro.torch.state.untouched import leaving_no_trace
from cerebro.torch.tensors import get_logits

_ROWS = 3  # that go through the model


def check_first_batch(
    estimator: Estimator, signature: Signature, sample: Sample, train: Split | None
) -> None:
    """Scores a few real rows as validation would, and leaves no trace in the trial.

    `train` is None if the trial does not have all of its rows. An error of the user's own code is
    left to training, since a callback may yet set up what that code needs.
    """
    rows = pick_rows(estimator, signature, sample)
    with leaving_no_trace(estimator):
        norms = [m for m in estimator.model.train().modules() if is_batch_norm(m) and m.training]
        estimator.model.eval()
        try:
            if estimator.collate_fn:
                CollateCheck(estimator, signature).check_all(rows)
            with _finding_lone_values(norms) as lone:
                _check_step(estimator, signature, [array[:_ROWS] for array in rows])
        except Exception as error:
            raise_if_explained(error)
            return
    steered = estimator.callbacks or estimator.augment_fn or estimator.step_fn  # may change modes
    if lone and train and not steered:
        refusal = lone_row_error(estimator.batch_size, train)
        if refusal:
            raise refusal


def lone_row_error(batch_size: int, train: Split) -> ConfigError | None:
    """What to say of batch norm, if a partition ends in a batch of one row."""
    sizes = [train.rows_in(number) for number in range(len(train.partitions))]

    def lone(size: int) -> list[int]:
        return [rows for rows in sizes if rows and (rows - 1) % size == 0]

    if not lone(batch_size):
        return None
    nearest = sorted(range(2, 2 * batch_size + 64), key=lambda size: abs(size - batch_size))
    size = next((size for size in nearest if not lone(size)), None)
    return ConfigError(
        f"Batch norm cannot train on one row, but with batch_size={batch_size} a partition of "
        f"{lone(batch_size)[0]:,} rows ends in such a batch. "
        + (f"Use batch_size={size}." if size else "Use fewer partitions, or nn.LayerNorm.")
    )


def _check_step(estimator: Estimator, signature: Signature, rows: list[Array]) -> None:
    estimator = copy.copy(estimator)
    estimator.compile = False
    batches, objective = Batches(signature, estimator.collate_fn), Objective(estimator, signature)
    inputs, labels, weights = batches([array.copy() for array in rows])
    targets, ids = objective.targets(inputs, labels), tokens.get_input_ids(inputs)
    seen: list[Any] = []
    hook = estimator.model.register_forward_hook(lambda *call: seen.append(get_logits(call[2])))
    try:
        with hook, _Pairing(_ROWS) as pairing, no_broadcasting(), torch.enable_grad():
            scored = objective(inputs, labels, weights, training=False)
    except Exception as error:
        raise_if_explained(error)
        if seen and not scores_itself(estimator):  # so it was the loss that failed
            _check_classes(estimator, signature, rows, seen[0])
            _explain_loss(estimator, signature, labels, seen[0], error)
        raise
    _check_classes(estimator, signature, rows, scored.outputs)
    if pairing.found:  # a constant may have the batch's length by chance, but not two lengths
        with _Pairing(2) as pairing, torch.enable_grad():
            objective(*batches([array[:2].copy() for array in rows]), training=False)
    if pairing.found:
        raise ConfigError(
            "The loss combines a tensor of shape (rows,) with one of shape (rows, 1), which pairs "
            "every output with every label. Give the labels the output's shape, as with "
            "labels.view_as(outputs). To mean all pairs, use (1, rows)."
        )
    Metrics(estimator).check(*objective.pair(scored.outputs, targets))
    if estimator.step_fn and scored.outputs is not None:
        rotated = batches([array[rotate(_ROWS)] for array in rows])
        moves_batch = moves_rows((inputs, labels), rotated[:2], _ROWS)
        again = objective(*rotated, training=False).outputs
        if moves_rows(scored.outputs, again, _ROWS) and not moves_batch:
            raise ConfigError(
                "step_fn returns its outputs in another order than the batch's rows, so each "
                "would be scored against the label of another. Put them back in the rows' order."
            )
    if not (seen and (objective.padding or objective.is_causal)):
        return
    gradient = _find_gradient(scored.loss, seen[-1])
    if gradient is not None and objective.is_causal:
        tokens.check_taught_tokens(ids, gradient)
    if gradient is not None and objective.padding:
        _check_padding(objective.padding, gradient, labels)


def _explain_loss(
    estimator: Estimator, signature: Signature, labels: Any, outputs: Any, error: Exception
) -> None:
    """Raises an error that names the cause of the loss's failure, if that is known."""
    if signature.labels is None and labels is None:
        raise no_labels_error(signature, "a step_fn") from error
    if find_task(estimator.loss)[0] != "other":
        raise DataError(
            f"The loss cannot take labels of {_describe(labels)} with outputs of "
            f"{_describe(outputs)}: {str(error).rstrip('.')}. Change the last layer, the loss, "
            f"or {'the labels that collate_fn returns' if estimator.collate_fn else 'the labels'}."
        ) from error


def _check_classes(
    estimator: Estimator, signature: Signature, rows: list[Array], outputs: Any
) -> None:
    """Holds the whole label column to the loss, if a `collate_fn` passes its values on."""
    if not estimator.collate_fn or estimator.row_filter is not None:
        return
    numbers = [n for n in (signature.labels or {}).values() if isinstance(n, int)]
    if len(numbers) != 1 or not isinstance(outputs, torch.Tensor):
        return
    wire, task = signature.wires[numbers[0]], find_task(estimator.loss)[0]
    column = signature.columns[wire.columns[0]]
    low, high = (0, len(wire.classes) - 1) if wire.classes else (column.low, column.high)
    if task == "sparse" and outputs.ndim == 2:
        units, ignored = outputs.shape[1], getattr(estimator.loss, "ignore_index", -100)
        wrong = (low < 0 and low != ignored) or (high >= units and high != ignored)
    else:
        units, wrong = 2, task == "binary" and (low < 0 or high > 1)
    if wrong and not wire.shape and CollateCheck(estimator, signature).passes_on(rows, numbers[0]):
        found = f"have {high + 1} classes" if wire.classes else f"run from {low:g} to {high:g}"
        raise DataError(
            f'The labels in "{column.name}" {found}, but under this loss the model has {units} '
            f"classes, from 0 to {units - 1}. Give the last layer a unit for each class, with "
            "nn.CrossEntropyLoss(), or renumber the labels in collate_fn."
        )


def _find_gradient(loss: Any, outputs: Any) -> Any:
    """The loss's gradient by the outputs, which shows what it makes of them."""
    if not (isinstance(outputs, torch.Tensor) and outputs.requires_grad and loss.requires_grad):
        return None
    return torch.autograd.grad(loss, outputs, allow_unused=True)[0]


def _check_padding(padding: Padding, gradient: Any, labels: Any) -> None:
    """Refuses a loss that depends on the outputs for steps beyond a row's last label."""
    if padding.beyond_rows(gradient, labels).any():
        fix = "Leave out the steps whose label is -100, or NaN among floats"
        if padding.own is not None:
            fix = "Have collate_fn pad the labels with -100, or floats with NaN, or mask the loss"
        raise ConfigError(
            "The loss counts the padding of the ragged labels, so a score would depend on how far "
            f"each row was padded. {fix}."
        )


@contextmanager
def _finding_lone_values(norms: list[Any]) -> Iterator[list[Any]]:
    """Lists the norms that get one value for each row and channel. An image of one row has many."""
    found: list[Any] = []

    def note(module: Any, args: tuple[Any, ...]) -> None:
        if args and args[0].numel() == _ROWS * args[0].shape[1]:
            found.append(module)

    with ExitStack() as stack:
        for module in norms:
            stack.enter_context(module.register_forward_pre_hook(note))
        yield found


class _Pairing(TorchFunctionMode):  # type: ignore[misc]
    """Notices (n,) broadcast against (n, 1), where only one of them comes from the model."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self.found = rows, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, n = func(*args, **(kwargs or {})), self._rows
        if isinstance(result, torch.Tensor) and result.shape == (n, n):
            given = [each for each in args if isinstance(each, torch.Tensor)]
            broadcasts = {tuple(each.shape) for each in given} == {(n,), (n, 1)}
            self.found |= broadcasts and {each.requires_grad for each in given} == {True, False}
        return result


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"type {type(value).__name__}"
    shape = ", ".join(["rows", *map(str, value.shape[1:])])
    return f"{str(value.dtype).removeprefix('torch.')} ({shape})"
