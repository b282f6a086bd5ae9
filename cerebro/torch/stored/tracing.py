"""Writing a function of some modules as a `torch.export` archive."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

from cerebro.torch import internals
from cerebro.torch.state.placing import move_module
from cerebro.torch.tensors import get_logits


def write_archive(
    function: Callable[..., Any],
    models: Sequence[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    open_axes: Mapping[Any, list[int]],
    path: Path,
    extra_files: dict[str, str],
) -> Any:
    """Traces a function of these models for the CPU, and loads the archive again.

    `open_axes` has, by tensor, the axes whose lengths stay open as far as the models allow. The
    first, which is the batch's, must.
    """
    shapes = torch.export.ShapesCollection()
    for tensor, axes in open_axes.items():
        shapes[tensor] = {axis: Dim.AUTO if axis else Dim.DYNAMIC for axis in axes}
    module = _Spelled(function, models, len(args), list(kwargs)).eval().requires_grad_(False)
    move_module(module, torch.device("cpu"))

    def trace() -> Any:
        with _quiet():
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
            _forget_origin(program)
            torch.export.save(program, path, extra_files=extra_files)
            return torch.export.load(path).module()

    loaded = trace()
    if not _refuses_one_row(loaded, args, kwargs):
        return loaded
    with internals.lengths_from_one():  # which EmbeddingBag needs, and LSTM cannot take
        return trace()


def _forget_origin(program: Any) -> None:
    """An archive would keep the rows that it was traced on, and lines of the user's source.

    Of a tensor that is a slice, as of a table, it would keep all the memory.
    """
    for tensor in (*program.state_dict.values(), *program.constants.values()):
        if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes:
            tensor.data = tensor.data.clone()
    leaves, nesting = internals.flatten(program.example_inputs)
    blank = [torch.zeros_like(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    program.example_inputs = internals.unflatten(blank, nesting)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)


def _refuses_one_row(loaded: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a guard of the trace's does. Any other failure is left for the caller's check."""
    leaves, nesting = internals.flatten((args, kwargs))
    first = [leaf[:1] if isinstance(leaf, torch.Tensor) and leaf.ndim else leaf for leaf in leaves]
    args, kwargs = internals.unflatten(first, nesting)
    try:
        loaded(*args, **kwargs)
    except Exception as error:
        return isinstance(error, AssertionError)
    return False


class _Spelled(torch.nn.Module):  # type: ignore[misc]
    """A module with a parameter for each argument: `torch.export` opens no axis within `**kwargs`.

    It returns the `.logits` of an output that has them, whose class a loader might not know.
    """

    def __init__(
        self, function: Callable[..., Any], models: Sequence[Any], positions: int, keys: list[str]
    ) -> None:
        super().__init__()
        self.models = torch.nn.ModuleList(models)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return get_logits(function(*args, **kwargs))

        names = [*(f"input_{number}" for number in range(positions)), *keys]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        vars(forward)["__signature__"] = inspect.Signature(
            [inspect.Parameter(n, kind) for n in names]
        )
        self.forward = forward


@contextmanager
def _quiet() -> Iterator[None]:
    """A trace that fails prints its whole graph, beside the error that says why."""
    logger = logging.getLogger("torch.fx.experimental")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with redirect_stderr(StringIO()):
            yield
    finally:
        logger.setLevel(level)
