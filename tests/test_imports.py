import subprocess
import sys


def loaded_by(statement, candidates):
    script = f"import sys; {statement}; print(*sorted(set({candidates}) & set(sys.modules)))"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_the_public_modules_load_neither_tensorflow_nor_an_engine():
    public = "import cerebro.tune, cerebro.backend, cerebro.keras, cerebro.torch, cerebro.tracking"
    heavy = ["tensorflow", "keras", "torch", "pyspark", "dask", "distributed", "optuna"]
    assert loaded_by(public, heavy) == []


def test_a_worker_loads_nothing_that_counts_cores_before_it_is_pinned():
    assert loaded_by("import cerebro.worker.main", ["numpy", "pyarrow", "tensorflow"]) == []


def test_importing_leaves_the_csv_module_as_it_was():
    script = "import csv; was = csv.field_size_limit(); import cerebro.tune, cerebro.cli.run"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert csv.field_size_limit() == was"], check=True
    )
