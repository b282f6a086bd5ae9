"""What each release stored still opens and resumes. Mend the code, and never the stored files."""

import json
import shutil
from pathlib import Path

import pytest

from cerebro.driver.resuming.fingerprints import python_version
from cerebro.events import TrialRewound
from cerebro.storage.migrations import pickles
from cerebro.storage.store import opened
from cerebro.tune import load_result
from tests import faults
from tests.compatibility import program, program_with_objects
from tests.compatibility.folds import check_stored_folds_open_and_resume
from tests.compatibility.outcomes import nearly, outcome_of
from tests.integration import serving
from tests.linear import assert_same_weights

STORED_BY = "3.11"


@pytest.fixture(params=["format_1", "format_2", pytest.param("format_3", marks=pytest.mark.slow)])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "stored")


@pytest.fixture
def expected(stored):
    """From unbroken runs, by the release that stored it."""
    return nearly(json.loads((stored / "expected.json").read_text()))


def test_a_finished_search_opens_without_its_builder(stored, expected):
    result = load_result(stored / "store", "grid")
    assert outcome_of(result) == expected["finished"]
    assert result.trials[0].params["layer"] == (3, "tanh")
    assert "no such activation" in result.trials[2].error


@pytest.mark.skipif(python_version() != STORED_BY, reason="the pickle holds Python 3.11's bytecode")
def test_a_result_that_a_stored_builder_refers_to_still_gives_its_model(tmp_path):
    """The pickle is of format_1's "grid", with its best model's files read."""
    here = Path(__file__).parent
    store = shutil.copytree(here / "format_1" / "store", tmp_path / "store")
    pickled = pickles.loads((here / "result_in_format_1" / "result.pickle").read_bytes())
    vars(pickled._archive.folder.store).update(vars(opened(store)))

    loaded = load_result(store, "grid")
    assert pickled.best_params == loaded.best_params
    assert_same_weights(pickled.keras(), loaded.keras())


def test_a_finished_search_is_extended_as_if_it_had_never_ended(backend, stored, expected):
    result = program.grid(backend, stored / "store", 3).fit(program.table())
    assert outcome_of(result) == expected["extended"]


def test_an_interrupted_search_is_found_and_ends_as_an_unbroken_one(backend, stored, expected):
    (folder,) = stored.glob("store/runs/asha-*")
    tables, before = set(stored.glob("store/data/*")), load_result(stored / "store", folder.name)
    assert max(len(trial.visits) for trial in before.trials) == 3
    result = program.asha(backend, stored / "store").fit(program.table())
    assert (result.name, outcome_of(result)) == (folder.name, expected["resumed"])
    assert set(stored.glob("store/data/*")) == tables


@pytest.mark.parametrize("version", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_cross_validation_on_a_frozen_base_opens_and_resumes(backend, tmp_path, version):
    check_stored_folds_open_and_resume("keras", version, backend, tmp_path)


@pytest.mark.slow
def test_a_saved_pipeline_predicts_as_it_did(spark, stored, expected):
    from pyspark.ml import PipelineModel

    rows = [(pair.tolist(), single) for pair, single, _ in program.table()[:10].to_numpy()]
    frame = spark.createDataFrame(rows, "pair array<double>, single double").coalesce(1)
    scored = PipelineModel.load(str(stored / "pipeline")).transform(frame).collect()
    assert [row["kind__output"] for row in scored] == expected["finished"]["outputs"]


@pytest.mark.slow
def test_an_mlflow_model_predicts_as_it_did(stored, expected):
    import mlflow

    model = mlflow.pyfunc.load_model(str(next(stored.glob("mlflow/**/MLmodel")).parent))
    scored = model.predict(program.table()[:10][["pair", "single"]])
    assert scored["kind__output"].tolist() == expected["resumed"]["outputs"]


@pytest.mark.slow
@pytest.mark.skipif(
    python_version() != STORED_BY, reason=f"only Python {STORED_BY} can run its builder"
)
def test_a_server_extends_a_stored_job_with_the_builder_that_it_kept(stored, expected):
    with serving.server(stored) as (_, client):
        client.post("/searches/served/trials/0/extend", json={"epochs": 1}).raise_for_status()
        serving.await_status(client, "served", "completed")
        assert client.get("/searches/served/trials/0/history").json() == expected["served"]


only_its_python = pytest.mark.skipif(
    python_version() != STORED_BY, reason=f"only Python {STORED_BY} can run its builder"
)


@pytest.fixture
def with_objects(tmp_path):
    """The folder, and what unbroken runs gave."""
    folder = shutil.copytree(Path(__file__).with_name("objects_in_format_1"), tmp_path / "stored")
    return folder, nearly(json.loads((folder / "expected.json").read_text()))


@pytest.mark.parametrize("harm", [None, "data", "checkpoint"])
def test_a_builder_that_refers_to_a_store_resumes(backend, with_objects, harm):
    (stored, expected), runs = with_objects, set(with_objects[0].glob("store/runs/*"))
    (folder,) = stored.glob("store/runs/grid-*")
    if harm == "data":
        shutil.rmtree(stored / "store/data")
    if harm == "checkpoint":
        trials = load_result(stored / "store", folder.name)._state.trials
        latest = next(
            m.checkpoint for t in trials for m in t.models if m.checkpoint != m.epoch_checkpoint
        )
        (folder / latest.sidecar).write_bytes(b"")
    result = program_with_objects.on_table(backend, stored / "store")
    assert outcome_of(result) == expected["on_table"]
    assert set(stored.glob("store/runs/*")) == runs
    assert len(faults.journalled(stored / "store", folder.name, TrialRewound)) == (
        harm == "checkpoint"
    )


def test_a_script_that_prepares_its_rows_again_resumes(backend, with_objects):
    stored, expected = with_objects
    result = program_with_objects.on_prepared(backend, stored / "store")
    assert (result._state.runs, outcome_of(result)) == (2, expected["on_prepared"])


@pytest.mark.slow
@only_its_python
def test_a_kept_builder_that_holds_stores_is_extended(with_objects):
    stored, expected = with_objects
    with serving.server(stored) as (_, client):
        client.post("/searches/served/trials/0/extend", json={"epochs": 1}).raise_for_status()
        serving.await_status(client, "served", "completed")
        assert client.get("/searches/served/trials/0/history").json() == expected["served"]
