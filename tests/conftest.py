import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Workers have one thread each here, and a reference must add numbers in the same order.
os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
# Naming a GPU makes it an error for a worker to train without it.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CEREBRO_TEST_GPU", "")
# So that workers and commands find the NumPy framework, as they would one that is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "frameworks"), os.environ.get("PYTHONPATH")])
)

from cerebro.backend import LocalBackend
from cerebro.storage import LocalStore
from cerebro.storage.store import opened
from tests.models import make_table

pytest.register_assert_rewrite("tests.compatibility.folds", "tests.storage.contract")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def store(tmp_path):
    return opened(LocalStore(tmp_path / "store"))


@pytest.fixture(scope="session")
def backend():
    """Warm workers for searches in Keras."""
    with LocalBackend(2) as warm:
        yield warm


@pytest.fixture(scope="session")
def numpy_backend():
    """Warm workers for searches in NumPy. A backend restarts them when the framework changes."""
    with LocalBackend(2) as warm:
        yield warm


@pytest.fixture
def prepared(store):
    """A store with 150 training rows and 50 validation rows, in two partitions."""
    LocalBackend(2).prepare_data(store, make_table(), 0.25)
    return store


@pytest.fixture(scope="session")
def spark():
    if not shutil.which("java"):
        pytest.skip("Spark needs Java, and this machine has none")
    from pyspark.sql import SparkSession

    settings = {"spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "4"}
    session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    session.sparkContext.setLogLevel("ERROR")
    yield session
    session.stop()


@pytest.fixture(scope="module")  # an idle cluster would take CPU from all later tests
def dask_client():
    """Two Dask workers in processes. The client is not the current one."""
    from tests.backend.dask_clusters import local_cluster

    with local_cluster() as client:
        yield client


@pytest.fixture(scope="session")
def real_data():
    """Public data sets, which are not part of the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("CEREBRO_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("this machine lacks the public data sets; set CEREBRO_TEST_DATA")
    return folder
