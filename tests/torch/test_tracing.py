"""Whatever the tracer takes for a function of each row is one."""

import random

import pytest
import torch

from cerebro.torch.frozen.expressions import Constant, Input, Operation
from cerebro.torch.frozen.tracing import Tracer

ROW_WISE = [
    lambda x: x.view(len(x), -1) if x.is_contiguous() else x.flatten(1),
    lambda x: x.reshape(-1, 3, 3),
    lambda x: x.unsqueeze(-1).transpose(1, -1),
    lambda x: x.unsqueeze(1).permute(0, *range(x.ndim, 0, -1)).contiguous(),
    lambda x: x[:, None][..., :],
    lambda x: x.double().float(),
    lambda x: 2 / (1 + x.abs() ** 2),
    lambda x: -x * (x > 0) + (x == 1) - (x != 2).float(),
    lambda x: x * torch.arange(x.shape[-1]),
]
OTHERS = [
    lambda x: x.transpose(0, 1),
    lambda x: x.transpose(-1, -x.ndim),
    lambda x: x.permute(*range(x.ndim)[::-1]),
    lambda x: x.reshape(-1, len(x)),
    lambda x: x.flatten().view_as(x).flip(0),
    lambda x: x[0],
    lambda x: x[None],
    lambda x: x[..., 0],
    lambda x: x[1:],
    lambda x: x[torch.arange(len(x)).flip(0)],
    lambda x: x.repeat(3, 1, 1),
    lambda x: x.expand(3, *x.shape),
    lambda x: x + x.flatten(1)[:, 0],
    lambda x: x + torch.rand(x.shape),
    lambda x: x - x.mean(0),
    lambda x: x.mul_(2),
    lambda x: (x.data.add_(1), x)[1],
    lambda x: (x[:1].zero_(), x)[1],
    lambda x: torch.add(x, 1, out=x),
]


def value(expression, rows):
    if isinstance(expression, Operation):
        args = [value(each, rows) for each in expression.args]
        return expression.function(*args, **expression.kwargs)
    if isinstance(expression, Input):
        return rows
    return expression.tensor if isinstance(expression, Constant) else expression


def traced(functions, rows):
    tracer, x = Tracer(len(rows), {}), rows.clone()
    tracer.note(x, Input("x", 0))
    with tracer:
        for function in functions:
            x = function(x)
    return x, tracer.expression_of(x)


@pytest.mark.parametrize("rows", [1, 3, 9])  # as long as other axes, so that shapes prove nothing
def test_an_expression_gives_each_row_its_value_among_any_others(rows):
    rng, table, proved = random.Random(rows), torch.linspace(-2, 2, 108).view(12, 3, 3), 0
    for _ in range(600):
        functions = rng.choices(ROW_WISE * 2 + OTHERS, k=rng.randint(1, 4))
        batch = rng.sample(range(12), rows)
        try:
            found, expression = traced(functions, table[batch])
        except (RuntimeError, IndexError):
            continue
        if expression:
            proved += 1
            torch.testing.assert_close(value(expression, table)[batch], found)
    assert proved > 100


@pytest.mark.parametrize("function", ROW_WISE)
def test_a_key_does_not_depend_on_the_number_of_rows(function):
    assert len({traced([function], torch.ones(n, 3, 3))[1].key for n in (1, 2, 5)}) == 1
