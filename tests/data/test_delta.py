"""Delta tables, as `deltalake` writes them. Those that Spark must write are in integration."""

import time
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from cerebro.data import Delta
from cerebro.errors import ConfigError, DataError
from tests.linear import linear
from tests.models import make_table, search
from tests.tables import prepared_rows


def rows(start, stop):
    return pa.table(make_table(stop).assign(n=range(stop)))[start:]


def numbers(table):
    return sorted(table["n"].to_pylist())


@pytest.fixture
def table(tmp_path):
    """200 rows in version 0, overwritten by 80 others in version 1."""
    write_deltalake(tmp_path / "t", rows(0, 200), partition_by="label")
    time.sleep(0.05)  # so that some time belongs to version 0 alone
    write_deltalake(tmp_path / "t", rows(200, 280), mode="overwrite")
    return tmp_path / "t"


def test_a_plain_path_is_the_latest_version(numpy_backend, store, table):
    result = search(numpy_backend, store, linear, data=table, epochs=1, shuffle=True)
    assert result.best_trial.val_rows == 20
    assert numbers(result.transform(table)) == list(range(200, 280))
    assert result.evaluate(table)["value"][0] == pytest.approx(
        result.evaluate(rows(200, 280))["value"][0]
    )


def test_an_earlier_version_by_number_or_by_time(numpy_backend, store, table):
    between = (table / f"_delta_log/{1:020d}.json").stat().st_mtime - 0.02
    for earlier in ({"version": 0}, {"timestamp": datetime.fromtimestamp(between, UTC)}):
        assert numbers(prepared_rows(numpy_backend, store, Delta(table, **earlier))) == [
            *range(200)
        ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"version": 7}, "at version 7"), ({"timestamp": "2001-01-01"}, "its earliest version is of")],
)
def test_a_version_that_is_not_there_is_refused(numpy_backend, store, table, options, message):
    with pytest.raises(DataError, match=message):
        prepared_rows(numpy_backend, store, Delta(table, **options))


def test_a_version_whose_files_were_vacuumed_is_refused(numpy_backend, store, table):
    DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(DataError, match="not found"):
        prepared_rows(numpy_backend, store, Delta(table, version=0))


def test_what_is_no_delta_table_is_refused(numpy_backend, store, tmp_path):
    with pytest.raises(DataError, match="holds no _delta_log"):
        prepared_rows(numpy_backend, store, Delta(tmp_path))
    for options in ({"version": -1}, {"timestamp": "1/2/26"}, {"version": 1, "timestamp": "2026"}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            Delta(tmp_path, **options)


def test_a_search_resumes_only_on_its_own_version(numpy_backend, store, table):
    first = search(numpy_backend, store, linear, data=table, epochs=1, name="s", shuffle=True)
    DeltaTable(table).alter.set_table_description("The same rows")
    with pytest.raises(ConfigError, match='the data \\("Delta version 1", "Delta version 2"\\)'):
        search(numpy_backend, store, linear, data=table, name="s", shuffle=True)
    again = search(
        numpy_backend, store, linear, data=Delta(table, version=1), name="s", shuffle=True
    )
    assert again.best_trial.history["val_loss"][0] == first.best_score


def test_the_split_does_not_depend_on_how_the_rows_lie_in_files(numpy_backend, store, tmp_path):
    write_deltalake(tmp_path / "one", rows(0, 60))
    for start in (40, 0, 20):
        write_deltalake(tmp_path / "many", rows(0, 60).slice(start, 20), mode="append")
    one, many = (prepared_rows(numpy_backend, store, tmp_path / name) for name in ("one", "many"))
    assert one["n"] == many["n"]
    with pytest.raises(DataError, match="has none among its files"):
        search(numpy_backend, store, linear, data=tmp_path / "many", shuffle="never")


def test_names_stay_text_and_added_columns_are_null_in_old_files(numpy_backend, store, tmp_path):
    write_deltalake(tmp_path / "a b", pa.table({"n": [0]}))
    added = pa.table({"n": [1], 'Odd" from t --': ["x"]})
    write_deltalake(tmp_path / "a b", added, mode="append", schema_mode="merge")
    found = prepared_rows(numpy_backend, store, tmp_path / "a b").sort_by("n")
    assert found.to_pydict() == {"n": [0, 1], 'Odd" from t --': [None, "x"]}
