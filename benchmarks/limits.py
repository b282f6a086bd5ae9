"""How long it takes to refuse what lies past each stated limit."""

import gzip
import tempfile
import time
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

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

SHARED = reduce(lambda value, _: [value, value], range(30), 1)
CASES["a constant of 2**30 values"] = ({"p": SHARED}, [1.0, 2.0])


def build(params):
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@contextmanager
def timing(title):
    started = time.perf_counter()
    try:
        yield
    except CerebroError as error:
        print(f"{title}: refused in {time.perf_counter() - started:.2f} s. {error}")


with timing("a choice of 10**12 options"):
    hp_choice(range(10**12))
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "long.csv.gz")
    path.write_bytes(gzip.compress(b"a,b\n1,") + gzip.compress(b"7" * 2**24) * 64)
    with timing("a CSV row of 1 GiB"):
        LocalBackend(1).prepare_data(folder, path, 0.5)
for title, (space, features) in CASES.items():
    with tempfile.TemporaryDirectory() as store, timing(title):
        search = GridSearch(LocalBackend(1), store, build, space, 1, verbose=0)
        search.fit(pa.table({"features": features, "label": [0, 1]}))
