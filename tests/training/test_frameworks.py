import functools
import sys

import numpy as np
import pytest

from cerebro.models import arrays
from cerebro.space.tree import Space
from cerebro.training.frameworks import find_used
from cerebro.usercode.code import UserCode
from cerebro.usercode.digest import find_package


def frameworks_of(body):
    exec(f"def build(params):\n    {body}", space := {"__name__": "__main__"})
    return find_used(UserCode(space["build"], Space({})))


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("from cerebro.keras import Estimator", ("keras",)),
        ("import cerebro_numpy; earlier.keras()", ("numpy",)),
        ("import cerebro_numpy, cerebro.keras", ("keras", "numpy")),
        ("import cerebro.torch; earlier.keras()", ("torch",)),
        ("import keras, torch, some_library", ("keras",)),
        ("return params['factory']()", ("keras",)),
    ],
)
def test_a_builders_frameworks_are_those_whose_packages_it_names(body, names):
    assert frameworks_of(body) == names


def test_a_users_own_module_is_neither_taken_for_a_framework_nor_run(tmp_path, monkeypatch):
    (tmp_path / "cerebro_store.py").write_text("raise SystemExit('it was run')")
    (tmp_path / "cerebro_project").mkdir()
    (tmp_path / "cerebro_project/framework.py").write_text("WIDTH = 3")
    monkeypatch.syspath_prepend(tmp_path)
    assert frameworks_of("return cerebro_store, cerebro_project.framework") == ("keras",)
    for name in ("cerebro_project", "cerebro_project.framework"):
        del sys.modules[name]


def test_a_wrapped_partial_belongs_to_its_functions_package():
    wrapper = functools.wraps(functools.partial(np.isscalar))(lambda params: None)
    assert find_package(wrapper) == "numpy"


def test_arrays_are_stored_by_their_values_whatever_their_strides():
    grid = np.arange(6.0).reshape(2, 3)
    weights = [grid.T, grid[::-1], grid[:, ::2], np.array(1.5)]
    loaded = arrays.loads(arrays.dumps({"weights": weights}))["weights"]
    assert [each.tolist() for each in loaded] == [each.tolist() for each in weights]
