"""Resuming a search on a table that has changed in other columns than the search's own."""

import pyarrow.compute as pc
import pytest

from cerebro.errors import ConfigError
from tests.linear import assert_same_weights, linear, native
from tests.models import make_table, search


def test_it_goes_on_unless_a_trial_has_used_a_changed_column(numpy_backend, store):
    def run(name, epochs, **columns):
        table = make_table().assign(**{"weight": 1.0, "note": 0} | columns)
        options = {"name": name, "visit_order": "fixed", "tensorboard": False}
        return search(numpy_backend, store, filtered, None, epochs, table, **options)

    run("s", 1)
    with pytest.raises(ConfigError, match=r'the data \("weight"\), which its trials have used'):
        run("s", 2, weight=2.0)
    resumed = run("s", 2, note=1)
    assert_same_weights(native(resumed.trials[0]), native(run("unbroken", 2).trials[0]))


def filtered(params):
    return linear(params, row_filter=pc.field("weight") > 0)
