"""Deferring what a framework imports only for features that a search seldom uses."""

import builtins
import gc
import importlib
import pickle
import subprocess
import sys

import pytest

from cerebro.worker import imports

LIBRARY = """
import heavy.plots as plots
from heavy import signal
try:
    import absent_library
except ImportError:
    absent_library = None
"""

KERAS = """
import sys
from cerebro.training import frameworks
from cerebro.worker.imports import quick_imports

with quick_imports():
    frameworks.named("keras").load()
print(*{"IPython", "matplotlib", "scipy.signal", "sklearn"}.intersection(sys.modules))
import keras, sklearn.base
assert issubclass(keras.wrappers.SKLearnRegressor, sklearn.base.BaseEstimator)
"""


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    (tmp_path / "heavy").mkdir()
    (tmp_path / "heavy/__init__.py").touch()
    (tmp_path / "heavy/signal.py").write_text("def double(x): return 2 * x")
    (tmp_path / "heavy/plots.py").write_text("colour = 'red'")
    (tmp_path / "framework.py").write_text(LIBRARY)
    (tmp_path / "users_own.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    unneeded = {"heavy.plots", "heavy.signal", "absent_library"}
    monkeypatch.setitem(imports.UNNEEDED, "framework", unneeded)
    yield
    for name in ("heavy", "heavy.plots", "heavy.signal", "framework", "users_own"):
        sys.modules.pop(name, None)


def test_a_deferred_import_happens_at_its_first_use(libraries):
    with imports.quick_imports():
        framework = importlib.import_module("framework")
    assert "heavy" not in sys.modules
    assert framework.absent_library is None
    assert (framework.signal.double(4), framework.plots.colour) == (8, "red")
    framework.plots.colour = "blue"
    assert sys.modules["heavy.plots"].colour == "blue"
    assert "colour" in dir(framework.plots)
    assert pickle.loads(pickle.dumps(framework.plots)) is sys.modules["heavy.plots"]


def test_other_code_gets_the_real_modules(libraries):
    with imports.quick_imports():
        own = importlib.import_module("users_own")
    assert (own.plots, own.signal) == (sys.modules["heavy.plots"], sys.modules["heavy.signal"])


def test_importing_and_collecting_are_as_before_even_after_an_error():
    usual = builtins.__import__
    with pytest.raises(ImportError), imports.quick_imports():
        importlib.import_module("absent_library")
    assert builtins.__import__ is usual
    assert gc.isenabled()


@pytest.mark.slow
def test_keras_loads_without_its_optional_libraries_and_can_still_use_them(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    assert subprocess.check_output([sys.executable, "-c", KERAS], text=True).strip() == ""
