"""No row or cell is lost or changed on the way into a search, or out of `transform`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cerebro_numpy import Estimator, Linear

from cerebro.cli.main import main
from cerebro.data.loading.dictionaries import MOST_DECODED_BYTES
from cerebro.data.loading.reader import ArrowReader
from cerebro.errors import ConfigError, DataError
from cerebro.layout import sum_over_epochs
from cerebro.storage import LocalStore
from cerebro.tune import GridSearch, hp_choice
from cerebro.tune.result import get_journal
from tests.tables import put

TABLE = pd.DataFrame({"x": np.arange(200.0), "label": np.arange(200) // 100})


def build(params):
    return Estimator(Linear(1))


def search(backend, folder, epochs=1, **options):
    options = {"feature_columns": "x", "verbose": 0, "name": "s"} | options
    return GridSearch(backend, LocalStore(folder), build, {}, epochs, **options)


def test_a_csv_comes_back_row_for_row_and_cell_for_cell(numpy_backend, tmp_path, capfd):
    result = search(numpy_backend, tmp_path).fit(TABLE)
    lines = ["x,bond,v,flag", "1.50,007,1.10,True", ",,,", "2,NA,2310009E13,False"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    scored = result.transform(tmp_path / "t.csv")
    assert scored["bond"].to_pylist() == ["007", None, "NA"]
    assert scored["flag"].to_pylist() == [True, None, False]
    assert scored["label__output"].is_null().to_pylist() == [False, True, False]
    main(["predict", str(tmp_path), "s", str(tmp_path / "t.csv")])
    written = capfd.readouterr().out.replace('"', "").splitlines()
    assert [line.rsplit(",", 2)[0] for line in written] == lines
    with pytest.raises(DataError, match='already has "label__class", "label__output"'):
        result.transform(result.transform(TABLE))


def test_a_number_for_all_columns_fills_no_label(numpy_backend, tmp_path):
    gappy = TABLE.assign(label=TABLE.label.where(TABLE.x > 4), x=TABLE.x.where(TABLE.x < 190))
    with pytest.raises(DataError, match=r'"label" has a null.* in 5 of 200 rows'):
        search(numpy_backend, tmp_path, missing=0).fit(gappy)
    result = search(numpy_backend, tmp_path, missing={"x": 0, "label": "drop"}).fit(gappy)
    assert result.transform(gappy)["label__output"].notna().all()


@pytest.mark.parametrize("is_sorted", [True, False])
def test_own_files_are_shuffled_into_a_copy_only_if_sorted_by_label(
    numpy_backend, tmp_path, is_sorted
):
    table = TABLE if is_sorted else TABLE.sample(frac=1, random_state=0)
    for name, rows in {"train_data/a": table[:100], "train_data/b": table[100:]}.items():
        put(tmp_path / name, pa.table(rows.to_dict("list")))
    put(tmp_path / "val_data/a", pa.table(TABLE[90:110].to_dict("list")))
    result = search(numpy_backend, tmp_path).fit_on_prepared_data()
    train = get_journal(result)[1].layout.train
    assert (train.rows, train.folder == "train_data") == (200, not is_sorted)
    for file in train.files:
        assert 0.3 < pq.read_table(tmp_path / train.folder / file)["label"].to_numpy().mean() < 0.7
    assert search(numpy_backend, tmp_path, 2).fit_on_prepared_data().best_trial.val_rows == 20


def test_prepared_data_takes_only_the_validation_that_split_it(numpy_backend, tmp_path):
    numpy_backend.prepare_data(LocalStore(tmp_path), TABLE.assign(late=TABLE.x >= 180), "late")
    for other in (0.5, "label"):
        with pytest.raises(ConfigError, match=f"validation={other!r} would have no effect"):
            search(numpy_backend, tmp_path, validation=other).fit_on_prepared_data()
    for own in (0.1, "late"):
        result = search(numpy_backend, tmp_path, validation=own).fit_on_prepared_data()
        assert result.best_trial.val_rows == 20


@pytest.mark.parametrize("in_lists", [False, True])
def test_repeated_cells_are_read_in_blocks_of_bounded_size(store, tmp_path, in_lists):
    cells = pa.DictionaryArray.from_arrays([0] * 100, ["word " * 100_000])
    cells = pa.ListArray.from_arrays(range(101), cells) if in_lists else cells
    pq.write_table(pa.table({"text": cells}), tmp_path / "t", store_schema=False)
    reader = ArrowReader(store, str(tmp_path), {})
    blocks = list(reader.read(*reader.spans(reader.whole("t")), ["text"]))
    assert {block.schema for block in blocks} == {pq.read_schema(tmp_path / "t")}
    assert sum(map(len, blocks)) == 100
    assert max(block.nbytes for block in blocks) < MOST_DECODED_BYTES


def test_steps_are_planned_without_counting_through_the_epochs():
    for first, end in np.random.default_rng(0).integers(12, size=(50, 2)).tolist():
        epochs = range(first, end)
        assert sum_over_epochs([1, 20, 300], epochs) == sum([1, 20, 300][n % 3] for n in epochs)
    assert sum_over_epochs([1, 2], range(10**30)) == 15 * 10**29


def test_a_space_past_a_limit_is_refused_by_it(numpy_backend, tmp_path):
    with pytest.raises(ConfigError, match="over 100,000 options"):
        hp_choice(range(10**12))
    shared = 1
    for _ in range(30):
        shared = [shared, shared]
    with pytest.raises(ConfigError, match="over 1,000,000 values"):
        GridSearch(numpy_backend, tmp_path, build, {"a": shared}, 1)
