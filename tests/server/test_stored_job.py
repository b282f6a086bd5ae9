from dataclasses import replace

import pytest

from cerebro.errors import StoreError
from cerebro.server.stored_job import StoredJob
from cerebro.storage.search_folder import SearchFolder
from tests import faults

JOB = StoredJob({"estimator": "model.py:build"}, "/home", 1.5)


def test_a_change_never_overwrites_and_a_torn_one_loses_nothing(store):
    folder, paused = SearchFolder(store, "s"), replace(JOB, halted="paused")
    JOB.write(folder)
    first = folder.read("job.json")
    paused.write(folder)
    folder.write("job.revisions/00000001.json", b"")
    assert (StoredJob.read(folder), folder.read("job.json")) == (paused, first)
    JOB.write(folder)
    assert StoredJob.read(folder) == JOB
    faults.flip(folder.path("job.revisions/00000002.json"))
    with pytest.raises(StoreError, match=r"00000002\.json is damaged"):
        StoredJob.read(folder)
