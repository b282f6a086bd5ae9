"""Every use of a private part of TensorFlow, so that an upgrade has one place to check."""

import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from cerebro.seeds import derive_seed


@contextmanager
def keeping_seed() -> Iterator[None]:
    """Restores TensorFlow's global seed after the block."""
    eager = context.context()
    seed, rng = eager._seed, getattr(eager, "_rng", None)
    try:
        yield
    finally:
        eager._seed, eager._rng = seed, rng


def seed_datasets(seed: int) -> None:
    """Seeds as `tf.random.set_seed` does, which would also throw away every optimised graph."""
    eager = context.context()
    eager._seed, eager._rng = seed, random.Random(seed)


def seed_layers_in(dataset: Any, seed: int, spare: set[int]) -> None:
    """Reseed the random layers that a dataset calls, except for the variables in `spare`."""
    pending, found = [dataset], {}
    while pending:
        step = pending.pop()
        pending.extend(step._inputs())
        for wrapper in step._functions():
            for variable in wrapper.function.variables:
                if "seed_generator_state" in variable.name and id(variable) not in spare:
                    found[id(variable)] = variable
    for number, variable in enumerate(found.values()):
        variable.assign([derive_seed(seed, number), 0])


def autograph_as_when_eager() -> Any:
    """Within this, a dataset's functions are converted as they are outside any `tf.function`."""
    return ag_ctx.ControlStatusCtx(ag_ctx.Status.UNSPECIFIED)


def is_eager_tensor(value: Any) -> bool:
    return isinstance(value, ops.EagerTensor) and value.dtype not in (tf.resource, tf.variant)


def view_tensor(tensor: Any) -> Any:
    """Returns a tensor's values. `numpy` would copy what is already in the host's memory."""
    return tensor._numpy()


def leave_branches(graph: Any) -> Any:
    """Finds the function's graph in which this one is a branch or a loop's body, at any depth."""
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def add_barrier(tensor: Any) -> Any:
    """Keeps XLA from fusing the operations that make a tensor with those that use it."""
    return gen_xla_ops.xla_optimization_barrier([tensor])[0]


def call_with(function: Any, arguments: tuple[Any, ...], handles: dict[int, Any]) -> Any:
    """Call a concrete function on other variables than those that it was traced with."""
    captured = [handles.get(id(tensor), tensor) for tensor in function.captured_inputs]
    flat = function.function_type.unpack_inputs(function.function_type.bind(*arguments))
    return function._call_flat(list(flat), captured)


def list_resources(function: Any) -> list[Any]:
    """The variables and lookup tables that a concrete function uses, which a SavedModel must track.

    The function has only their handles, and a closure may be all that holds the objects.
    """
    handles = {id(tensor) for tensor in function.captured_inputs if tensor.dtype == tf.resource}
    kinds, found = (tf.Variable, tf.saved_model.experimental.TrackableResource), {}
    for each in gc.get_objects():
        if any(base in kinds for base in type(each).__mro__):
            own = vars(each)
            handle = own.get("_handle", own.get("_resource_handle_value"))
            if id(handle) in handles:
                found[id(handle)] = each
    return [found[id(tensor)] for tensor in function.captured_inputs if id(tensor) in found]
