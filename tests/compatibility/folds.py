"""The test of `*_folds_in_format_*`, which each framework's own environment runs."""

import json
import shutil
from pathlib import Path

from cerebro.tune import load_result
from tests.compatibility import program_with_folds
from tests.compatibility.outcomes import nearly, outcome_of


def check_stored_folds_open_and_resume(framework, version, backend, tmp_path):
    stored = Path(__file__).with_name(f"{framework}_folds_in_format_{version}")
    store = shutil.copytree(stored / "store", tmp_path / "store")
    expected = nearly(json.loads((stored / "expected.json").read_text()))
    builder = program_with_folds.BUILDERS[framework]
    assert outcome_of(load_result(store, "finished", builder)) == expected
    result = program_with_folds.search(framework, backend, store, "interrupted")
    assert (result._state.runs, outcome_of(result)) == (2, expected)
