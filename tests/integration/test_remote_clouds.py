"""Emulators of Google Cloud Storage and Azure, and a bucket that is mounted as a folder."""

import io
import uuid
from types import SimpleNamespace

import pyarrow as pa
import pytest

from cerebro.backend import SparkBackend
from cerebro.errors import StoreError
from cerebro.storage import Store
from cerebro.storage.store import opened
from cerebro.tune import load_result
from tests.integration import servers
from tests.linear import assert_same_weights, linear, native
from tests.models import make_table, search
from tests.storage import contract
from tests.storage.contract import *  # noqa: F403

AZURE = "abfs://tests@cerebro.dfs.invalid"


@pytest.fixture(scope="module")
def google(tmp_path_factory):
    with servers.fake_gcs(tmp_path_factory.mktemp("gcs")) as options:
        yield "gs://tests", options


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    with servers.azurite(tmp_path_factory.mktemp("azurite")) as options:
        yield AZURE, options


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    with (
        servers.minio(tmp_path_factory.mktemp("minio")) as options,
        servers.mounted_bucket(tmp_path_factory.mktemp("rclone"), options) as folder,
    ):
        yield folder, {}


@pytest.fixture(params=["google", "azure", "mount"])
def any_store(request):
    root, options = request.getfixturevalue(request.param)
    return opened(Store(f"{root}/{uuid.uuid4().hex}", **options))


def test_a_lease_expires_and_fences_its_holder(any_store, monkeypatch):
    contract.check_a_lease_from_another_machine_expires_and_its_holder_then_cannot_write(
        any_store, monkeypatch
    )


def test_a_search_runs_is_extended_and_replays(any_store, numpy_backend):
    options = {"data": make_table(), "name": "at 12:30"}
    search(numpy_backend, any_store, linear, epochs=1, **options)
    result = search(numpy_backend, any_store, linear, epochs=2, **options)
    assert [len(trial.visits) for trial in result.trials] == [2]
    assert load_result(any_store, "at 12:30").trials == result.trials
    assert_same_weights(result.replay(0), native(result.trials[0]))
    assert any_store.files(f"{any_store.runs_path}/logs")
    assert not [name for name in any_store.files(any_store.prefix_path) if "partial" in name]


def test_sparks_executors_prepare_a_table(any_store, spark):
    frame = spark.createDataFrame(pa.table(make_table()))
    assert SparkBackend(spark, 2).prepare_data(any_store, frame, 0.25) == (150, 50)


def test_the_mount_really_cannot_append(mount):
    (file := mount[0] / "file").write_bytes(b"a")
    with pytest.raises(OSError), file.open("ab", buffering=0) as again:  # noqa: PT011
        again.write(b"b")


def test_azure_writes_and_moves_a_file_of_over_256_mib(azure):
    store, size = opened(Store(f"{AZURE}/large", **azure[1])), 257 << 20
    store.write(f"{AZURE}/large/a", io.BytesIO(bytes(size - 3) + b"end"))
    store.move(f"{AZURE}/large/a", f"{AZURE}/large/b")
    file = store.open(f"{AZURE}/large/b")
    assert (store.files(store.prefix_path), file.size, file.read(size - 3, 9)) == (
        ["b"],
        size,
        b"end",
    )


@pytest.mark.parametrize(
    ("server", "root", "change"),
    [
        ("azure", AZURE, {"account_key": "d3Jvbmc="}),
        ("azure", AZURE.replace("tests", "absent"), {}),
        ("google", "gs://absent", {}),
    ],
)
def test_a_wrong_key_or_bucket_is_reported_without_retries(request, server, root, change):
    options = request.getfixturevalue(server)[1] | change
    with pytest.raises(StoreError, match="Check the store's path and your rights"):
        opened(Store(root, **options)).write(f"{root}/a/file", b"")


@pytest.mark.parametrize("any_store", ["google"], indirect=True)
def test_a_file_that_vanishes_as_it_is_opened_is_absent(any_store, monkeypatch):
    any_store.write(path := f"{any_store.prefix_path}/claim", b"mine")
    client = any_store.volume._connect(any_store.prefix_path)

    def open_and_delete(key):
        file = client.open_input_file(key)
        client.delete_file(key)
        return file

    racing = SimpleNamespace(open_input_file=open_and_delete, get_file_info=client.get_file_info)
    monkeypatch.setattr(any_store.volume, "_connect", lambda path: racing)
    assert any_store.read_if_present(path) is None
