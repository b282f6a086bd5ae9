"""Running one search with and without fusing, and seeing that it makes no difference."""

import numpy as np
import pyarrow as pa
import torch
from torch import nn, optim

from cerebro.events import HopFinished
from cerebro.torch import Estimator
from cerebro.tune import GridSearch, hp_choice
from tests.faults import journalled
from tests.linear import native

WIDTH = 12


def mlp(dropout=0.2, outputs=3):
    hidden = nn.Linear(WIDTH, 17), nn.ReLU(), nn.Dropout(dropout), nn.Linear(17, 9), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(9, outputs))


def estimate(model, rate, **options):
    defaults = {"loss": nn.CrossEntropyLoss(), "batch_size": 8, "metrics": ["accuracy"]}
    options.setdefault("optimizer", optim.AdamW(model.parameters(), rate, weight_decay=rate))
    return Estimator(model=model, **defaults | options)


def make_table(rows=560):
    """Three classes, with columns to regress on, to weigh by and to embed."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, WIDTH)).astype("float32")
    return pa.table(
        {
            "features": list(x),
            "label": x[:, :3].argmax(1),
            "flag": (x[:, 0] > 0).astype("float32"),
            "amount": x[:, 0] * x[:, 1],
            "weight": rng.uniform(0.5, 2, rows).astype("float32"),
            "tokens": list(rng.integers(0, 20, (rows, 6))),
        }
    )


def run(backend, store, builder, space, epochs=2, **options):
    """Gives the result, and why each trial that trained alone did so."""
    space = {name: hp_choice(list(values)) for name, values in space.items()}
    options = {"verbose": 0, "visit_order": "fixed", "validation": 0.5, **options}
    result = GridSearch(backend, store, builder, space, epochs, **options).fit(make_table())
    hops = journalled(store, result.name, HopFinished)
    return result, {hop.trial: hop.outcome.alone for hop in hops if hop.outcome.alone}


def run_both_ways(backend, store, builder, space, **options):
    """Asserts that both give the same bits and errors. Returns what `run` gives with fusing."""
    fused, alone = run(backend, store, builder, space, name="fused", **options)
    plain, none = run(backend, store, builder, space, name="plain", fuse=False, **options)
    assert not none
    for ours, theirs in zip(fused.trials, plain.trials, strict=True):
        assert (ours.status, ours.error) == (theirs.status, theirs.error), ours.params
        assert ours.history.keys() == theirs.history.keys()
        for name, values in ours.history.items():
            message = f"{name} of {ours.params}"
            np.testing.assert_allclose(values, theirs.history[name], 1e-12, err_msg=message)
        if ours.status == "completed":
            assert_same_state(ours, theirs)
    return fused, alone


def assert_same_state(one, other):
    states = native(one).state_dict(), native(other).state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=0, msg=lambda text: f"{one.params}: {text}")
