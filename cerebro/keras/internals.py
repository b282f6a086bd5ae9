"""Every use of a private part of Keras, but for those that only one Keras backend needs."""

import collections
import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import keras
import numpy as np
from keras.src.backend.common import global_state, masking
from keras.src.models import functional
from keras.src.random import seed_generator
from keras.src.utils import rng_utils, tracking

from cerebro.events import Mode

_KERAS_FOLDER = keras.__file__.removesuffix("__init__.py")
_WRAPS = keras.config.backend() == "tensorflow"  # elsewhere a Keras variable holds a plain array
_MODES: dict[str, Mode] = {"up": "max", "down": "min"}
_BOOKKEEPING = {
    # Indexes by id of what other attributes hold, and signatures of methods.
    *("_tracker", "_trainable_variables_indices", "_call_signature", "_loss_ids", "_nodes"),
    # What TensorFlow keeps for its own checkpoints.
    *("_self_setattr_tracking", "_self_saveable_object_factories", "_self_update_uid"),
    *("_self_unconditional_checkpoint_dependencies", "_self_unconditional_dependency_names"),
    *("_self_unconditional_deferred_dependencies", "_self_name_based_restores"),
    # A seed generator's first value, which is then in its variable.
    *("_initial_seed", "_initializer"),
    # What only callbacks and get_config use.
    *("history", "stop_training", "_auto_config"),
}
_WITH_NUMBERS = (
    *(keras.Regularizer, keras.constraints.Constraint),
    keras.optimizers.schedules.LearningRateSchedule,
)
_SURROUNDINGS = {
    # Where a layer or a variable stands, what it is called, and what its last call left.
    *("_inbound_nodes", "_outbound_nodes", "name", "_name", "_path", "_parent_path"),
    *("build", "_build_shapes_dict", "_losses", "_losses_override"),
}

PRIVATE_SETTINGS = ("_fn", "_fn_kwargs")
"""The attributes that hold what the user gave an object, although no property sets them."""
MACHINERY = frozenset(
    {"built", "compiled", "compile", "history", "stop_training", "stop_evaluating"}
    | {"stop_predicting", "train_function", "test_function", "predict_function", "build"}
    | {"_compile_loss", "_compile_metrics", "_loss_tracker", "_losses"}
)
"""The attributes that Keras changes as it builds, compiles and runs a model."""
_WRAPPED_FIELDS = {
    "tensorflow.ListWrapper": "_storage",
    "tensorflow._DictWrapper": "__wrapped__",
    "tensorflow.Function": "python_function",
    "tensorflow.Generator": "state",
    "jaxlib.PjitFunction": "__wrapped__",
}

_with_default_jit: weakref.WeakSet[Any] = weakref.WeakSet()

Context = tuple[tuple[str, Any], ...]
"""The arguments, such as `training`, that Keras passes on to the layers that a model calls."""


def start_afresh(seed: int) -> None:
    """Seed Keras and restart its automatic names, so that every build's AUC is "auc"."""
    global_state.set_global_attribute("object_name_uids", None)
    keras.utils.set_random_seed(seed)


@contextmanager
def noting_default_jit() -> Iterator[None]:
    """Notes the models that are compiled within the block with `jit_compile` left to Keras.

    On a CPU, Keras keeps no sign of whether its False was the user's.
    """
    owner = next(cls for cls in keras.Model.__mro__ if "jit_compile" in vars(cls))
    own_compile = vars(owner)["compile"]

    @wraps(own_compile)
    def compile_and_note(model: Any, *args: Any, **kwargs: Any) -> None:
        own_compile(model, *args, **kwargs)
        _with_default_jit.discard(model)
        if kwargs.get("jit_compile", "auto") == "auto":
            _with_default_jit.add(model)

    owner.compile = compile_and_note
    try:
        yield
    finally:
        owner.compile = own_compile


def has_default_jit(model: Any) -> bool:
    return model in _with_default_jit


@contextmanager
def keeping_callers_state() -> Iterator[None]:
    """Restores the random generators and Keras's automatic names after the block.

    Building a model in the user's process must not reseed it or reuse its layers' names.
    """
    python, numpy = random.getstate(), np.random.get_state()
    keys = ("object_name_uids", seed_generator.GLOBAL_SEED_GENERATOR, rng_utils.GLOBAL_RANDOM_SEED)
    keras_state = {key: global_state.get_global_attribute(key) for key in keys}
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for key, value in keras_state.items():
            global_state.set_global_attribute(key, value)


def shared_seed_generator() -> Any:
    """The generator that `keras.random` draws from when it is given no seed."""
    return seed_generator.global_seed_generator()


def use_shared_seed_generator(generator: Any) -> None:
    global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, generator)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def is_fully_built(model: Any) -> bool:
    return all(layer.built for layer in all_layers(model))


def declare_input(model: Any, shape: tuple[int, ...], dtype: str) -> None:
    """Gives a Sequential that has no `Input` one, as it would give itself on its first call."""
    model._layers = [keras.layers.InputLayer(shape, dtype=dtype), *model._layers]
    model.build((None, *shape))


def get_graph(model: Any) -> Any:
    """The graph of a Functional model, or of a Sequential that has one; else None."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, functional.Functional) else None


def has_own(model: Any, *methods: str) -> bool:
    """Whether these methods of the model are Keras's own."""
    return all(is_keras_own(getattr(getattr(model, name), "__func__", None)) for name in methods)


def list_nodes(model: Any) -> list[Any]:
    """A Functional model's calls, in the order in which it makes them."""
    levels = [model._nodes_by_depth[depth] for depth in sorted(model._nodes_by_depth, reverse=True)]
    return [node for level in levels for node in level if node.operation and not node.is_input]


def nest_outputs(model: Any, outputs: list[Any]) -> Any:
    """A Functional model's flat outputs, nested as a call of it gives them."""
    return functional.unpack_singleton(keras.tree.pack_sequence_as(model._outputs_struct, outputs))


def autocast_dtype(model: Any) -> str | None:
    """The type to which a model casts inputs that are real numbers, if it does."""
    return model.input_dtype if model._convert_input_args and model.autocast else None


def get_mask(tensor: Any) -> Any:
    return masking.get_keras_mask(tensor)


def attach_mask(tensor: Any, mask: Any) -> Any:
    if mask is not None:
        masking.set_keras_mask(tensor, mask)
    return tensor


def get_logits(tensor: Any) -> Any:
    """The logits behind a sigmoid's or a softmax's output, which a cross-entropy prefers."""
    return getattr(tensor, "_keras_logits", None)


def attach_logits(tensor: Any, logits: Any) -> Any:
    if logits is not None:
        tensor._keras_logits = logits
    return tensor


def call_context() -> Context:
    """The context of the model which is being called."""
    found = vars(global_state.get_global_attribute("current_call_ctx"))
    return tuple(sorted(item for item in found.items() if item[0] != "entry_layer"))


def set_call_context(context: Context, training: bool | None = None) -> None:
    """Sets it, and then does as a call of a layer with this `training` would."""
    found = vars(global_state.get_global_attribute("current_call_ctx"))
    kept = {"entry_layer": found["entry_layer"]}
    found.clear()
    found.update(context, **kept, **{} if training is None else {"training": training})


def within_call(model: Any, training: bool, function: Callable[[], None]) -> None:
    """Runs `function`, in which layers act as if the model had called them, but change nothing."""
    nothing = keras.ops.zeros(1)

    def call() -> Any:
        function()
        return nothing

    with keras.StatelessScope(), replacing_call(model, call):
        model(nothing, training=training)


def replacing_call(model: Any, function: Callable[[], Any]) -> AbstractContextManager[None]:
    """Within this, the model takes any inputs, and its outputs are those of `function`."""
    stand_ins = {"call": lambda *_, **__: function(), "_assert_input_compatibility": lambda _: None}
    return replacing(model, **stand_ins)


@contextmanager
def replacing(holder: Any, **methods: Any) -> Iterator[None]:
    """Within this, one of Keras's objects has these methods or attributes in place of its own."""
    before = {name: vars(holder)[name] for name in methods if name in vars(holder)}
    vars(holder).update(methods)
    try:
        yield
    finally:
        for name in methods.keys() - before.keys():  # a graph's key goes by the others' order
            del vars(holder)[name]
        vars(holder).update(before)


def set_trainable_alone(layer: Any, trainable: bool) -> None:
    """Sets one layer's flag. The public setter would also change the layers inside."""
    layer._trainable = trainable


def compile_arguments(model: Any) -> dict[str, Any]:
    return dict(model._compile_config.config) if model.compiled else {}


def build_symbolically(model: Any, batch: Any) -> None:
    model._symbolic_build(data_batch=batch)


def loss_trackers(model: Any) -> list[Any]:
    """The mean loss of each output, in a model with several."""
    return list(model._compile_loss.metrics) if model._compile_loss else []


def compiled_parts(model: Any) -> tuple[Any, Any]:
    """The objects that hold all compiled losses, and all compiled metrics. Either may be None."""
    return model._compile_loss, model._compile_metrics


def losses_by_path(model: Any, labels: Any, outputs: Any) -> dict[tuple[Any, ...], Any]:
    """The compiled losses themselves, by their outputs' paths. It builds them, as a step would."""
    compiled = model._compile_loss
    if not compiled.built:
        compiled.build(labels, outputs)
    return {entry.path: entry.loss for entry in compiled._flat_losses}


def loss_objects(model: Any) -> list[Any]:
    """The compiled losses, once they are built."""
    return [entry.loss for entry in getattr(model._compile_loss, "_flat_losses", None) or ()]


def loss_weights(model: Any) -> list[float]:
    """The weight of each compiled loss in the total."""
    weights = [entry.loss_weights for entry in model._compile_loss._flat_losses]
    return [1.0 if weight is None else float(weight) for weight in weights]


class LossCall(NamedTuple):
    """One call of a compiled loss, on the output at `place`. `values` are reduced to `value`."""

    loss: Any
    place: int
    labels: Any
    outputs: Any
    weights: Any
    masks: tuple[Any, ...]  # of the labels, the outputs and the values
    values: Any
    value: Any


@contextmanager
def watching_losses(model: Any) -> Iterator[list[LossCall]]:
    """Lists each call of a compiled loss within the block."""
    compiled, call_all, calls = model._compile_loss, model._compile_loss.call, []

    def call_one(loss: Any, place: int, labels: Any, outputs: Any, weights: Any) -> Any:
        unreduced, call = [], loss.call

        def noting(*arguments: Any) -> Any:
            unreduced.append(call(*arguments))
            return unreduced[-1]

        with replacing(loss, call=noting):
            value = loss(labels, outputs, weights)
        values = unreduced[-1] if unreduced else value  # a subclass may override __call__ itself
        masks = get_mask(labels), get_mask(outputs), get_mask(values)
        calls.append(LossCall(loss, place, labels, outputs, weights, masks, values, value))
        return value

    def call(labels: Any, outputs: Any, weights: Any = None) -> Any:
        losses_by_path(model, labels, outputs)
        paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
        entries = []
        for number, entry in enumerate(compiled._flat_losses):
            place = paths.index(entry.path) if entry.path in paths else number
            entries.append(entry._replace(loss=partial(call_one, entry.loss, place)))
        with replacing(compiled, _flat_losses=entries):
            return call_all(labels, outputs, weights)

    with replacing(compiled, call=call):
        yield calls


@contextmanager
def watching_penalties(model: Any) -> Iterator[list[Any]]:
    """Lists each term that Keras adds to the compiled losses within the block."""
    penalties, aggregate = [], model._aggregate_additional_loss

    def noting(penalty: Any) -> Any:
        penalties.append(penalty)
        return aggregate(penalty)

    with replacing(model, _aggregate_additional_loss=noting):
        yield penalties


@contextmanager
def zeroing_penalties(model: Any) -> Iterator[None]:
    """Within this, regularizers give 0. Beside a compiled loss, so does `add_loss`."""

    def zero(_: Any) -> Any:
        return keras.ops.zeros(())

    with ExitStack() as stack:
        for weight in model.weights:
            if weight.regularizer is not None:
                stack.enter_context(replacing(weight, _regularizer=zero))
        for layer in all_layers(model):
            if layer.activity_regularizer is not None:
                stack.enter_context(replacing(layer, activity_regularizer=zero))
        if model._compile_loss is not None:
            stack.enter_context(replacing(model, _aggregate_additional_loss=zero))
        yield


def list_metrics(model: Any) -> list[Any]:
    """Lists all metric objects, with the compiled ones in place of the object that holds them."""
    own = [metric for metric in model.metrics if metric is not model._compile_metrics]
    return own + list_compiled_metrics(model, False) + list_compiled_metrics(model, True)


def list_compiled_metrics(model: Any, weighted: bool) -> list[Any]:
    """Lists the compiled `metrics`, or else the `weighted_metrics`, once they are built."""
    name = "_flat_weighted_metrics" if weighted else "_flat_metrics"
    groups = getattr(model._compile_metrics, name, None) or ()
    return [metric for group in groups if group for metric in group.metrics]


def metrics_by_output(model: Any, *nests: Any) -> Iterator[tuple[Any, bool, list[Any]]]:
    """Each compiled metric, whether it is weighted, and its output's leaf of each nest.

    The first two nests are the labels and the outputs.
    """
    compiled = model._compile_metrics
    if not compiled.built:
        compiled.build(*nests[:2])
    flat = [compiled._flatten_y(nest) for nest in nests]
    for weighted, groups in enumerate((compiled._flat_metrics, compiled._flat_weighted_metrics)):
        for group, *leaves in zip(groups, *flat, strict=False):
            yield from ((each, bool(weighted), leaves) for each in (group.metrics if group else ()))


def get_option(loss: Any, name: str) -> Any:
    """One of a loss's options, or None. Not all of Keras's losses have theirs as attributes."""
    return getattr(loss, "_fn_kwargs", {}).get(name, getattr(loss, name, None))


def get_function(metric: Any) -> Any:
    """The function that a metric averages, with its arguments bound; None if it has none."""
    if not isinstance(metric, keras.metrics.MeanMetricWrapper):
        return None
    return partial(metric._fn, **metric._fn_kwargs)


def compiled_losses(model: Any, labels: Any, outputs: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Each loss, with the path of its output. Keras matches them, on a copy, as it will later."""
    compiled = model._compile_loss
    if compiled is None:
        return []
    copy = type(compiled)(compiled._user_loss, output_names=compiled.output_names)
    copy.build(labels, outputs)
    return [(entry.path, entry.loss) for entry in copy._flat_losses]


def compiled_results(
    model: Any, labels: Any, outputs: Any, weights: Any, with_loss: bool
) -> dict[str, Any]:
    """The compiled metrics, of these rows alone. `with_loss` calls the compiled losses too."""
    found, loss, metrics = {}, model._compile_loss, model._compile_metrics
    if loss is not None and with_loss:
        loss(labels, outputs, weights)
    if metrics is not None:
        metrics.reset_state()
        metrics.update_state(labels, outputs, weights)
        found = flat_logs(metrics.result())
    return found


def flat_logs(logs: Any) -> dict[str, Any]:
    """The logs as `fit` has them, where each entry of a dict goes by its own key."""
    flat: dict[str, Any] = {}
    for name, value in (logs or {}).items():
        flat |= flat_logs(value) if isinstance(value, dict) else {name: value}
    return flat


def name_metrics(model: Any) -> dict[str, Any]:
    """The metric objects, by the names under which the model reports them."""
    found = {metric.name: metric for metric in model.metrics}
    compiled = model._compile_metrics
    if compiled is not None and compiled.built:
        members = list_compiled_metrics(model, False) + list_compiled_metrics(model, True)
        for (name, result), metric in zip(compiled.result().items(), members, strict=False):
            found |= dict.fromkeys(flat_logs({name: result}), metric)
    return found


def get_direction(metric: Any) -> Mode | None:
    return _MODES.get(getattr(metric, "_direction", ""))


def optimizer_config(optimizer: Any) -> dict[str, Any]:
    """An optimizer's config, with the schedule itself, since a user's own may have no config."""
    rate = getattr(optimizer, "_learning_rate", None)
    if not callable(rate):
        return dict(optimizer.get_config())
    vars(optimizer)["_learning_rate"] = None
    try:
        return {**optimizer.get_config(), "learning_rate": rate}
    finally:
        vars(optimizer)["_learning_rate"] = rate


def list_number_holders(owners: list[Any], only_keras_own: bool) -> list[Any]:
    """Lists the dicts and lists with the settings of these objects, and of what they apply."""
    found: list[Any] = []
    for owner in owners:
        parts = [vars(owner).get(name) for name in ("_learning_rate", "activity_regularizer")]
        for weight in vars(owner).get("_trainable_variables", ()):
            parts += [weight.regularizer, weight.constraint]
        for part in [owner, *(each for each in parts if isinstance(each, _WITH_NUMBERS))]:
            if is_keras_own(type(part)) or not only_keras_own:
                found.append(vars(part))
            if isinstance(part, keras.optimizers.schedules.PiecewiseConstantDecay):
                found += [part.values] if type(part.values) is list else []
            if isinstance(part, keras.Loss) and runs_keras_own(part):
                found.append(vars(part).get("_fn_kwargs", {}))
    return found


def list_served_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def moving_averages(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_model_variables_moving_average", []))


def unbuild(optimizer: Any) -> None:
    """Let the optimizer be built again, for other variables."""
    optimizer.built = False
    optimizer._trainable_variables_indices = {}
    optimizer._tracker.unlock()


def drop_variable(optimizer: Any, variable: Any) -> None:
    del optimizer._variables[list(map(id, optimizer._variables)).index(id(variable))]
    optimizer._tracker.stored_ids["variables"].discard(id(variable))


def rate_variable(optimizer: Any) -> Any:
    """The learning rate's variable; None under a schedule."""
    rate = getattr(optimizer, "inner_optimizer", optimizer)._learning_rate
    return rate if isinstance(rate, keras.Variable) else None


def is_innermost(optimizer: Any) -> bool:
    return not hasattr(optimizer, "inner_optimizer")


def get_batch_counter(optimizer: Any) -> Any:
    """The variable that counts an optimizer's batches, of which several may make a step."""
    return optimizer._iterations


def get_rate_source(optimizer: Any) -> Any:
    """An optimizer's learning rate as it was given: a variable, a schedule or a function."""
    return optimizer._learning_rate


def raw(variable: Any) -> Any:
    """The backend's own variable inside a Keras one; or that itself, if the backend has none."""
    return variable._value if isinstance(variable, keras.Variable) and _WRAPS else variable


def close_summary_writers(callback: Any) -> None:
    callback._close_writers()
    callback._writers = {}


def is_keras_own(definition: Any) -> bool:
    """Whether Keras defines this class or function.

    A function goes by its file, since a wrapper may have copied its module's name.
    """
    if code := getattr(definition, "__code__", None):
        return bool(code.co_filename.startswith(_KERAS_FOLDER))
    return str(getattr(definition, "__module__", "")).startswith("keras.src.")


def runs_keras_own(measure: Any) -> bool:
    """Whether Keras defines a loss or a metric, and also the function that it wraps, if any."""
    function = getattr(measure, "fn", getattr(measure, "_fn", None))
    return is_keras_own(type(measure)) and (function is None or is_keras_own(function))


def is_container(kind: type) -> bool:
    plain = (list, tuple, dict, set, frozenset, collections.OrderedDict, collections.defaultdict)
    return kind in plain or kind.__module__ == "tensorflow.python.trackable.data_structures"


def find_plain_container(cls: type) -> type | None:
    """The built-in kind of container for one in which Keras tracks an attribute's layers."""
    return (
        cls.__base__ if cls.__module__ == tracking.__name__ and cls.__base__ is not object else None
    )


def find_wrapped_field(cls: type) -> str | None:
    """The attribute that holds what one of TensorFlow's or JAX's wrappers stands for."""
    return _WRAPPED_FIELDS.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}")


def traced_attributes(holder: Any, in_isolation: bool = False) -> dict[str, Any] | None:
    """The attributes of one of Keras's objects that can bear on a traced step.

    `in_isolation` leaves out those that only tell of its place in a model.
    """
    if not hasattr(holder, "__dict__"):
        return None
    found = {name: value for name, value in vars(holder).items() if name not in _BOOKKEEPING}
    if in_isolation and isinstance(holder, keras.Operation | keras.Variable):
        found = {name: value for name, value in found.items() if name not in _SURROUNDINGS}
    if isinstance(holder, keras.Variable) and not _WRAPS:
        del found["_value"]
    if decays := found.get("_weight_decay_by_var_key"):  # its keys differ from build to build
        keys = map(holder._var_key, holder._trainable_variables)
        found["_weight_decay_by_var_key"] = [decays.get(key) for key in keys]
    return found
