"""Preparing a CSV file's path, beside reading it with `pyarrow.csv` and preparing that table."""

import csv
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv

from cerebro.backend import LocalBackend

ROUNDS = 3


def make_files():
    """Yields each file's title, its table, and its arguments for pandas."""
    rng = np.random.default_rng(0)
    words = np.array(["card", "fee", "the", "my", "lost", 'a "top-up"', "why,", "café"])
    rows = 300_000
    mixed = pd.DataFrame(
        {
            "id": np.arange(rows),
            "day": pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.integers(365, size=rows), "D"),
            "town": rng.choice(["Oslo", "Lima", "Köln", None], rows),
            "price": rng.lognormal(3, 1, rows).round(2),
            "paid": rng.random(rows) < 0.5,
            "note": [" ".join(each) for each in rng.choice(words, (rows, 8))],
        }
    )
    numbers = pd.DataFrame(rng.normal(size=(100_000, 64)).astype("float32")).add_prefix("x")
    yield "100,000 rows of 64 floats", numbers, {}
    yield "The same with decimal commas", numbers, {"sep": ";", "decimal": ","}
    yield "300,000 rows of text, dates and numbers", mixed, {}
    yield "The same with every cell quoted", mixed, {"quoting": csv.QUOTE_ALL}
    yield "1,000 of those rows", mixed[:1000], {}
    yield (
        "1,000 rows of 5,000 integers",
        pd.DataFrame(rng.integers(256, size=(1000, 5000))).add_prefix("x"),
        {},
    )


def time_preparing(read):
    with tempfile.TemporaryDirectory() as store:
        started = time.perf_counter()
        LocalBackend(2).prepare_data(store, read(), 0.1)
        return time.perf_counter() - started


def compare(path, options):
    parse = pyarrow.csv.ParseOptions(delimiter=options.get("sep", ","))
    convert = pyarrow.csv.ConvertOptions(decimal_point=options.get("decimal", "."))
    readers = lambda: path, lambda: pyarrow.csv.read_csv(path, None, parse, convert)
    return np.median([list(map(time_preparing, readers)) for _ in range(ROUNDS)], axis=0)


if __name__ == "__main__":
    for title, table, options in make_files():
        with tempfile.TemporaryDirectory() as folder:
            table.to_csv(path := Path(folder, "table.csv"), index=False, **options)
            own, arrow = compare(path, options)
        print(f"| {title} | {own:.2f} | {arrow:.2f} | {own / arrow:.1f} |", flush=True)
