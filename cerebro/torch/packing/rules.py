"""What torch's functions do with `Tokens`.

A rule gets the function and its arguments. It raises `NeedsPadding` unless its result is that of
the padded tensors, whatever their padding holds.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from cerebro.torch.packing.attention import attend
from cerebro.torch.packing.draws import draw_mask
from cerebro.torch.packing.tokens import NeedsPadding, Tokens

Rule = Callable[..., Any]

RULES: dict[str, Rule] = {"scaled_dot_product_attention": lambda _, *a, **k: attend(*a, **k)}
"""By a function's name. That of an operator has no underscores, as in "rmul"."""

_ALL = slice(None)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _require(condition: Any) -> None:
    if not condition:
        raise NeedsPadding


def _make_stand_in(value: Any) -> Any:
    """Make a tensor with the shape and the type of some `Tokens`, and one value."""
    return value.empty.new_empty(()).expand(value.shape) if type(value) is Tokens else value


# Functions of each number, or of each token


@_rule("add radd sub rsub div truediv rtruediv rdiv neg pow square sqrt rsqrt exp log abs erf")
@_rule("tanh sigmoid relu gelu silu softplus log_sigmoid leaky_relu clamp clip where clone detach")
def map_numbers(function: Any, *args: Any, **options: Any) -> Tokens:
    """Apply a function that broadcasts its arguments."""
    _require(not options.get("inplace") and "out" not in options)
    given = [*args, *options.values()]
    place = next(n for n, each in enumerate(given) if type(each) is Tokens)
    first = given.pop(place)
    count, names = len(args), list(options)

    def call(own: Any, *others: Any) -> Any:
        values = [*others[:place], own, *others[place:]]
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    result: Tokens = first.then(call, [_align(each, first) for each in given])
    return result


def _align(other: Any, tokens: Tokens) -> Any:
    """Make an operand broadcast with the tokens' values, as it would with the padded tensor."""
    places, axis = tokens.places, tokens.axis
    if type(other) is Tokens:
        _require((other.axis, other.ndim) == (axis, tokens.ndim))
        _require(other.places is places or torch.equal(other.places.real, places.real))
        return other
    if not isinstance(other, torch.Tensor) or other.ndim < tokens.ndim - axis:
        return other
    _require(other.ndim <= tokens.ndim)
    other = other[(None,) * (tokens.ndim - other.ndim)]
    _require(all(other.shape[n] in (1, tokens.shape[n]) for n in (0, axis)))
    return other if other.shape[0] == other.shape[axis] == 1 else Tokens.pack(places, axis, other)


def _read_padding(mask: Any, tokens: Any) -> Any:
    """Pick a mask's values at the tokens' padding. Return None if it is no mask of the batch."""
    if type(tokens) is not Tokens or not isinstance(mask, torch.Tensor) or mask.requires_grad:
        return None
    leading = tokens.axis + 1
    if leading > 2 or mask.ndim != tokens.ndim or mask.shape[:leading] != tokens.shape[:leading]:
        return None
    if tokens.places.is_full:
        return None
    return mask[(tokens.places.numbers < 0).view(mask.shape[:leading])]


@_rule("mul rmul")
def _multiply(function: Any, left: Any, right: Any) -> Any:
    """A product with the batch's mask is known everywhere, as in mean pooling."""
    tokens, mask = (left, right) if type(left) is Tokens else (right, left)
    padding = _read_padding(mask, tokens)
    if padding is not None and not padding.any():
        return tokens.pad() * mask
    return map_numbers(function, left, right)


@_rule("masked_fill")
def _fill(function: Any, tokens: Any, mask: Any, value: Any) -> Any:
    padding = _read_padding(mask, tokens)
    if padding is not None and padding.all():
        return function(tokens.pad(), mask, value)
    return map_numbers(function, tokens, mask, value)


@_rule("to type type_as float double half bfloat16")
def _convert(function: Any, tokens: Any, *args: Any, **options: Any) -> Any:
    args = tuple(each.empty if type(each) is Tokens else each for each in args)
    if type(tokens) is not Tokens:
        return function(tokens, *args, **options)
    empty = function(tokens.empty, *args, **options)
    _require(empty.device == tokens.empty.device)
    dtype = empty.dtype
    return tokens if empty is tokens.empty else tokens.then(lambda x: x.to(dtype), empty=empty)


@_rule("contiguous")
def _keep(_: Any, tokens: Tokens) -> Tokens:
    return tokens


@_rule("requires_grad_")
def _require_grad(function: Any, tokens: Tokens, *args: Any) -> Tokens:
    function(tokens.compute(), *args)
    return tokens


@_rule("zeros_like ones_like empty_like full_like new_zeros new_ones new_full new_tensor")
def _make_like(function: Any, tokens: Tokens, *args: Any, **options: Any) -> Any:
    return function(_make_stand_in(tokens), *args, **options)


@_rule("dropout")
def _drop(_: Any, tokens: Tokens, p: float, training: bool, inplace: bool) -> Tokens:
    """Draw the padded tensor's mask, so that this draw and all later ones are the plain step's."""
    if not (training and p):
        return tokens
    _require(tokens.axis <= 1 and p < 1 and not inplace)
    kept = Tokens.pack(tokens.places, tokens.axis, draw_mask(tokens.shape, p))
    return tokens.then(lambda x, m: x * m.to(x.dtype).div_(1 - p), [kept], empty=tokens.empty)


@_rule("layer_norm rms_norm")
def _normalize(function: Any, tokens: Tokens, shape: Any, *args: Any, **options: Any) -> Tokens:
    _require(tokens.ndim - len(shape) > tokens.axis)
    return tokens.then(lambda x: function(x, shape, *args, **options))


@_rule("linear")
def _project(function: Any, tokens: Tokens, weight: Any, bias: Any = None) -> Tokens:
    product = tokens.then(function, [weight, bias], empty=_describe_product(tokens, weight.T, bias))
    product.is_dear = True
    return product


@_rule("addmm")
def _add_product(function: Any, bias: Any, tokens: Tokens, weight: Any) -> Tokens:
    empty = _describe_product(tokens, weight, bias)
    return tokens.then(lambda x, w, b: function(b, x, w), [weight, bias], empty=empty)


@_rule("matmul mm")
def _multiply_matrix(function: Any, tokens: Tokens, weight: Any) -> Tokens:
    return tokens.then(function, [weight], empty=_describe_product(tokens, weight, None))


def _describe_product(tokens: Tokens, weight: Any, bias: Any) -> Any:
    """Make the product for no tokens. Under autocast, the real call would copy all the weights."""
    _require(tokens.axis < tokens.ndim - 1 and weight.ndim == 2)
    _require(bias is None or bias.ndim == 1)
    empty = functional.linear(tokens.empty, weight.detach().T[:0])
    return empty.new_empty(*empty.shape[:-1], weight.shape[1])


def _find_feature_axis(tokens: Tokens, dim: Any) -> int:
    _require(type(dim) is int and dim % tokens.ndim > tokens.axis)
    return int(dim % tokens.ndim)


@_rule("softmax log_softmax logsumexp mean sum amax argmax")
def _reduce(function: Any, tokens: Tokens, dim: Any = None, *args: Any, **options: Any) -> Tokens:
    dim = _find_feature_axis(tokens, dim)
    return tokens.then(lambda x: function(x, dim, *args, **options))


@_rule("gather")
def _gather(function: Any, tokens: Tokens, dim: int, index: Any) -> Tokens:
    dim, leading = _find_feature_axis(tokens, dim), tokens.axis + 1
    _require(index.shape[:leading] == tokens.shape[:leading])
    return tokens.then(lambda x, at: function(x, dim, at), [_align(index, tokens)])


@_rule("cat concat")
def _join(function: Any, parts: Any, dim: int = 0) -> Any:
    first, *others = (each for each in parts if each.shape != (0,))  # as a new cache has
    if not others:
        return first
    dim = _find_feature_axis(first, dim)
    _require(all(type(each) is Tokens for each in others))
    return first.then(lambda *x: function(x, dim), [_align(each, first) for each in others])


@_rule("split chunk")
def _split(function: Any, tokens: Tokens, size: Any, dim: int = 0) -> tuple[Tokens, ...]:
    dim = _find_feature_axis(tokens, dim)
    empties = function(tokens.empty, size, dim)
    parts = tokens.then(lambda x: function(x, size, dim), empty=tokens.empty)
    return tuple(parts.then(lambda x, n=n: x[n], empty=each) for n, each in enumerate(empties))


# Shapes


@_rule("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(function: Any, tokens: Any, *args: Any, **options: Any) -> Any:
    made = function(*map(_make_stand_in, (tokens, *args)), **options)
    if type(tokens) is not Tokens:
        return made
    _require(made.dtype == tokens.empty.dtype)
    shape, places = tuple(made.shape), tokens.places
    if shape == tokens.shape:
        return tokens
    between = math.prod(tokens.shape[1 : max(1, tokens.axis)])
    fitting = (n for n in range(1, len(shape)) if math.prod(shape[1:n]) == between)
    axis = next((n for n in fitting if (shape[0], shape[n]) == places.real.shape), 0)
    _require(axis or (between == 1 and shape[:1] == (places.real.numel(),)))
    before, after, old = (1, *shape[1:axis]) if axis else (), shape[axis + 1 :], tokens.axis
    return tokens.then(lambda x: x.reshape(*before, x.shape[old], *after), axis=axis)


@_rule("transpose permute movedim")
def _permute(function: Any, tokens: Tokens, *args: Any) -> Tokens:
    marks = torch.empty(0).as_strided((0,) * tokens.ndim, [*range(tokens.ndim)])
    order = function(marks, *args).stride()
    _require(order[0] == 0)
    return tokens.then(lambda x: x.permute(order), axis=order.index(tokens.axis))


@_rule("expand expand_as")
def _expand(function: Any, tokens: Any, *args: Any) -> Any:
    made = function(*map(_make_stand_in, (tokens, *args)))
    if type(tokens) is not Tokens:
        return made
    _require(made.ndim == tokens.ndim and made.shape[0] == tokens.shape[0])
    _require(made.shape[tokens.axis] == tokens.shape[tokens.axis])
    sizes = [-1 if n in (0, tokens.axis) else size for n, size in enumerate(made.shape)]
    return tokens.then(lambda x: x.expand(sizes))


@_rule("getitem")
def _index(_: Any, tokens: Tokens, index: Any) -> Any:
    """Index the other axes; or else pick positions, as `hidden[:, 0]` and `logits[mask]` do."""
    items = list(index) if type(index) is tuple else [index]
    used = sum(map(_count_axes, items))
    gap = next((n for n, each in enumerate(items) if each is ...), len(items))
    items[gap : gap + 1] = [_ALL] * (tokens.ndim - used)
    end = next(n for n in range(len(items) + 1) if sum(map(_count_axes, items[:n])) > tokens.axis)
    leading, rest = items[:end], items[end:]
    _require(all(each is None or type(each) in (int, slice) for each in rest))
    slices = zip((each for each in leading if each is not None), tokens.shape, strict=False)
    if all(type(each) is slice and each.indices(n) == (0, n, 1) for each, n in slices):
        _require(leading[0] is not None)
        whole = (*(each and _ALL for each in leading), *rest)
        return tokens.then(lambda x: x[whole], axis=end - 1)
    _require(tokens.axis <= 1)
    numbers = tokens.places.numbers.view(tokens.shape[: tokens.axis + 1])[tuple(leading)]
    if list(map(type, leading)) == [slice, slice] and numbers.shape[1] > 1 and len(numbers):
        return tokens.narrow(numbers).then(lambda x: x[(_ALL, _ALL, *rest)])
    return tokens.pick(numbers)[(..., *rest)]


def _count_axes(item: Any) -> int:
    if item is None or item is ...:
        return 0
    is_mask = isinstance(item, torch.Tensor) and item.dtype == torch.bool
    return int(item.ndim) if is_mask else 1


# Losses


@_rule("cross_entropy nll_loss")
def _score(function: Any, logits: Tokens, labels: Any, **options: Any) -> Any:
    """Compute only the logits whose labels count."""
    _require((logits.axis, logits.ndim) in ((0, 2), (2, 3)) and not labels.is_floating_point())
    _require(options["size_average"] is options["reduce"] is None)
    counted = labels != options["ignore_index"]
    picked = logits.pick(logits.places.numbers.view(labels.shape)[counted])
    loss = function(picked, labels[counted], **options)
    if options["reduction"] != "none":
        return loss
    return loss.new_zeros(labels.shape).masked_scatter(counted, loss)
