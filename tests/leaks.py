"""Looking for secrets in what has left a store."""

import io
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from cerebro.tracking import mlflow_model
from cerebro.tune.trained import get_artifact

TOWNS = ["ash", "birch", "cedar", "elm"]


def private_table(rows=48):
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows).astype("float32")
    emails = [f"person{n}@example.org" for n in range(rows)]
    towns = [TOWNS[n % 4] for n in range(rows)]
    return pd.DataFrame({"x": x, "town": towns, "email": emails, "label": np.where(x > 0, 8, 3)})


def contents(path):
    """All bytes in a file or a folder, and in the zip files among them."""
    files = [Path(path)] if Path(path).is_file() else Path(path).rglob("*")
    found = [file.read_bytes() for file in files if file.is_file()]
    for content in filter(lambda each: each.startswith(b"PK"), found.copy()):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            found += map(archive.read, archive.namelist())
    return b"".join(found)


def assert_nothing_private(path, table, *secrets):
    content = contents(path)
    needles = [text.encode() for text in ("@example.org", "hunter2", *secrets)]
    needles += [value.astype("float64").tobytes() for value in table["x"].to_numpy()]
    needles += [repr(float(value)).encode() for value in table["x"]]
    assert [needle for needle in needles if needle in content] == []
    assert not any(value.tobytes() in content for value in table["x"].to_numpy())


def save_for_mlflow(model, folder):
    mlflow_model.save(get_artifact(model), str(folder))
    return folder


def assert_predicts_elsewhere(folder, model, rows):
    """In a process that cannot import the tests."""
    script = f"""
import pickle, sys
sys.modules["tests"] = None
import mlflow.pyfunc
predicted = mlflow.pyfunc.load_model({str(folder)!r}).predict(pickle.load(sys.stdin.buffer))
predicted.to_pickle("predicted.pickle")
"""
    command, cwd = [sys.executable, "-c", script], folder.parent
    subprocess.run(command, input=pickle.dumps(rows), cwd=cwd, check=True)
    predicted = pd.read_pickle(cwd / "predicted.pickle")
    pd.testing.assert_frame_equal(predicted, model.transform(rows)[list(predicted)], atol=1e-5)
