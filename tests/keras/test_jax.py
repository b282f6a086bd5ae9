"""Keras's backend is fixed as it is imported, so whatever needs JAX runs in a subprocess."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from cerebro.backend import LocalBackend
from cerebro.errors import ConfigError
from cerebro.keras.backends.choice import adopt, chosen_backend
from cerebro.tune import load_result
from cerebro.tune.trained import get_artifact
from tests.models import make_table, search, stateful
from tests.reference import assert_same_weights, needs_tensorflow

ROOT = Path(__file__).parents[2]

pytestmark = needs_tensorflow


def on_jax(*arguments):
    # Workers have one thread each here, and a reference must add numbers in the same order.
    settings = {"KERAS_BACKEND": "jax", "PJRT_NPROC": "1"}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    ran = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr


def pytest_on_jax(tmp_path, *arguments):
    on_jax("-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "t", *arguments)


@pytest.mark.slow
def test_all_that_is_particular_to_jax(tmp_path):
    pytest_on_jax(tmp_path, "tests/keras/on_jax.py")


@pytest.mark.slow
def test_callbacks_weights_and_dicts_act_as_on_tensorflow(tmp_path):
    """A choice of the other files' tests. With KERAS_BACKEND=jax, all of them can be run."""
    words = ["see_what_they_would", "dict_inputs", "class_weights_train", "text_tags"]
    pytest_on_jax(tmp_path, "tests/keras", "-k", " or ".join(words))


@pytest.mark.slow
def test_trials_that_differ_in_numbers_share_their_scans(tmp_path):
    words = "(random_models and 0) or users_own_layer"
    pytest_on_jax(tmp_path, "tests/keras/sharing/test_numbers.py", "-k", words)


@pytest.mark.slow
def test_frozen_layers_outputs_are_kept_as_on_tensorflow(tmp_path):
    words = ["inside", "lambda", "spent", "meets_the_base_once", "changes_only_its_own"]
    pytest_on_jax(tmp_path, "tests/keras/frozen/test_outputs.py", "-k", " or ".join(words))


@pytest.mark.slow
def test_a_model_loads_on_the_other_backend_but_its_search_does_not_go_on_there(prepared, tmp_path):
    script = f"""
import os, sys
from cerebro.backend import LocalBackend
from tests.models import search, stateful

with LocalBackend(1) as warm:
    for name in ("tensorflow", "jax"):
        os.environ["KERAS_BACKEND"] = name
        search(warm, {prepared.prefix_path!r}, stateful, epochs=1, name=name)
assert "keras" not in sys.modules

from cerebro.cli.main import main

folder, store = {str(tmp_path)!r}, {prepared.prefix_path!r}
for name in ("tensorflow", "jax"):
    rows, output = f"{{folder}}/rows.parquet", f"{{folder}}/{{name}}"
    assert not main(["predict", store, name, rows, "-o", output + ".parquet"])
    assert not main(["export", store, name, "-o", output + ".keras"])
assert "tensorflow" not in sys.modules
"""
    table = make_table(9)
    table.to_parquet(tmp_path / "rows.parquet")
    on_jax("-c", script)
    for name in ("tensorflow", "jax"):
        result = load_result(prepared, name, stateful)
        assert get_artifact(result.get_best_model()).card.backend == name, (
            "a warm worker was reused"
        )
        assert_same_weights(result.keras(), keras.saving.load_model(tmp_path / f"{name}.keras"))
        predicted = pd.read_parquet(tmp_path / f"{name}.parquet")["label__output"]
        np.testing.assert_allclose(predicted, result.transform(table)["label__output"], rtol=1e-5)
    with pytest.raises(ConfigError, match=r"ran on jax, .* set KERAS_BACKEND=jax"):
        result.replay(0)
    with pytest.raises(ConfigError, match=r"keras_backend \(was jax, now tensorflow\)"):
        search(LocalBackend(1), prepared, stateful, epochs=2, name="jax")


def test_the_backend_is_found_as_keras_would_find_it(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    assert chosen_backend() == "tensorflow", "Keras is loaded"
    monkeypatch.delitem(sys.modules, "keras")
    assert chosen_backend() == "jax"
    monkeypatch.delenv("KERAS_BACKEND")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    assert chosen_backend() == "tensorflow"
    (tmp_path / "keras.json").write_text(json.dumps({"backend": "torch"}))
    with pytest.raises(ConfigError, match='TensorFlow or JAX, but Keras\'s backend is "torch"'):
        chosen_backend()


def test_a_process_that_cannot_take_the_drivers_backend_refuses(monkeypatch):
    with pytest.raises(ConfigError, match=r"is jax, but .* already loaded Keras on tensorflow"):
        adopt("jax")
    monkeypatch.delitem(sys.modules, "keras")
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ConfigError, match=r"is jax, which .* cannot import\. Install jax there"):
        adopt("jax")
