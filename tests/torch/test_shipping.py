"""Builders that reach those of torch's modules that are objects of their own classes."""

import pytest
import torch
from torch.backends import cudnn

from cerebro.usercode.shipping import pack, unpack


@pytest.mark.parametrize(
    "function",
    [
        lambda summary: torch.ones(len(summary.labels.classes)) if summary else 1,
        lambda _: torch.ops.aten.add(torch.ones(1), 1).item(),
        lambda _: torch.backends.cudnn.benchmark,
        lambda _: cudnn.benchmark,
    ],
    ids=["an attribute named classes", "ops", "cudnn", "cudnn by its own name"],
)
def test_they_are_pickled_by_name(function):
    assert unpack(pack(function))(None) == function(None)
