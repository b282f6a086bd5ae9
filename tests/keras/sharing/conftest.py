import pytest

from cerebro.backend import LocalBackend
from tests.models import make_table


@pytest.fixture
def long(store):
    """Partitions of 1,201 rows: 300 batches of 4, and a short one."""
    LocalBackend(2).prepare_data(store, make_table(2669), 0.1)
    return store
