"""How long it takes to refuse what lies past each stated limit."""

import tempfile
import time
from functools import reduce

import pyarrow as pa

from cerebro.backend import LocalBackend
from cerebro.errors import CerebroError
from cerebro.tune import GridSearch, hp_choice

VECTOR = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
VECTOR = pa.struct(VECTOR | {"values": pa.list_(pa.float64())})
CASES = {
    "a grid of 10**30 points": ({f"p{n}": hp_choice(range(10)) for n in range(30)}, [1.0, 2.0]),
    "a space 10,000 levels deep": (reduce(lambda s, _: {"p": s}, range(10_000), {}), [1.0, 2.0]),
    "arrays 17 levels deep": ({}, [reduce(lambda cell, _: [cell], range(17), 1.0)] * 2),
    "rows of 2**31 - 1 values": ({}, pa.array([(0, 2**31 - 1, [5], [1.0])] * 2, VECTOR)),
}

for title, (space, features) in CASES.items():
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as store:
        try:
            search = GridSearch(LocalBackend(1), store, lambda params: None, space, 1, verbose=0)
            search.fit(pa.table({"features": features, "label": [0, 1]}))
        except CerebroError as error:
            print(f"{title}: refused in {time.perf_counter() - started:.2f} s. {error}")
