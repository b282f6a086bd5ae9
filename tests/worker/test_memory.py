"""Sizing the caches from a worker's memory, and saying what to raise when it is too little."""

import logging
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerebro.backend import LocalBackend
from cerebro.backend.base import get_engine
from cerebro.backend.pool import Pool
from cerebro.comm.messages import DeviceAssignment, Grant
from cerebro.training.trainer import is_out_of_memory
from cerebro.tune import hp_choice
from cerebro.worker import cgroups, gpus, memory
from cerebro.worker.memory import GB, Limit
from cerebro.worker.messages import Inspect
from cerebro.worker.resources import Resources, cache_sizes
from tests.linear import assert_sequential, linear
from tests.models import search

OVERHEAD = "spark.executor.memoryOverhead"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")


class Loaded(Limit):
    """The limit of a worker that holds 1 GB."""

    def spare(self):
        return self.share - GB


def granted(share, workers=1):
    return Loaded(OVERHEAD, share * workers, share, workers)


def with_grant(grant):
    backend = LocalBackend(1)
    plan = replace(get_engine(backend).plan(), grant=grant)
    get_engine(backend).plan = lambda: plan
    return backend


def test_with_plenty_of_memory_the_caches_are_as_asked():
    assert cache_sizes(granted(16 * GB), 2 * GB, None) == (2 * GB, 2 * GB, None, None)
    assert cache_sizes(granted(100 * GB), 50 * GB, None).rows == 50 * GB


@given(st.integers(0, 64 * GB), st.integers(0, 32 * GB))
def test_the_caches_always_leave_room_for_training(share, asked):
    sizes = cache_sizes(granted(share), asked, None)
    assert 0 <= sizes.rows <= asked
    assert sizes.rows * 1.25 + sizes.models <= max(0, (share - GB) * 2 / 3) + 2
    assert bool(sizes.why_fewer_rows) == (sizes.rows < asked)


@given(st.integers(GB // 4, 4 * GB), st.integers(1, 8), st.integers(1, 16))
def test_the_value_that_is_advised_is_enough(share, workers, asked):
    why = cache_sizes(granted(share, workers), asked * GB, None).why_fewer_rows
    value = int(why.partition(" to ")[2].partition("g")[0])
    raised = granted(value * GB // workers, workers)
    assert cache_sizes(raised, asked * GB, None).rows > asked * GB - 16


def test_models_on_a_gpu_share_a_quarter_of_what_is_free_there(cards):
    cards(0, 4096)
    resources = Resources(Grant(), DeviceAssignment("1", (0,), 1), gpus.claim(["1"]), 2)
    assert resources.cache_sizes(0).models == 1.5 * GB


def test_sparks_default_overhead_is_too_little_for_any_framework():
    warning = memory.shortfall(Grant(memory=384 << 20, memory_setting=OVERHEAD, workers=4))
    assert f"Raise {OVERHEAD} from 0.4 GB to 12g, or run fewer than 4 workers in it." in warning
    assert memory.shortfall(Grant(memory=12 * GB, memory_setting=OVERHEAD, workers=4)) is None
    assert memory.shortfall(Grant()) is None


@pytest.mark.parametrize(
    ("version", "limit", "unlimited", "stat"),
    [
        (2, "memory.max", "max", "anon {0}\nfile {1}\nshmem {0}\n"),
        (1, "memory.limit_in_bytes", 2**63 - 4096, "total_rss {0}\ntotal_shmem {0}\ncache {1}\n"),
    ],
)
def test_workers_share_what_the_jvm_leaves_of_a_container(
    container, monkeypatch, version, limit, unlimited, stat
):
    used = stat.format(GB // 4, GB)  # the page cache does not count
    container(version, {f"pod/app/{limit}": unlimited, f"pod/{limit}": GB, "pod/memory.stat": used})
    monkeypatch.setattr(memory, "_held_by_workers", lambda: {"self": GB // 4})
    found = memory.tightest_limit(Grant(workers=3))
    assert found == Limit("the container's memory limit", GB, GB // 4, 3)


def test_a_worker_that_is_short_of_memory_says_so_and_trains_without_caches(prepared, caplog):
    grant = Grant(memory=GB // 2, memory_setting=OVERHEAD)
    with caplog.at_level(logging.INFO, "cerebro"):
        result = search(with_grant(grant), prepared, linear)
    assert_sequential(result, linear, prepared)
    assert f"too little for training. Raise {OVERHEAD} from 0.5 GB to 3g." in caplog.text
    assert caplog.text.count("too little memory for memory_cache_gb=2, so it reads some rows") == 1


def test_a_trial_that_cannot_allocate_fails_with_advice(numpy_backend, prepared):
    def build(params):
        bytearray(params["size"])
        return linear(params)

    fine, failed = search(numpy_backend, prepared, build, {"size": hp_choice([1, 2**60])}).trials
    assert fine.error is None
    assert "MemoryError\nThe trial ran out of memory. Give it a smaller batch_size" in failed.error


@pytest.mark.slow
def test_tensorflows_error_is_known_for_a_lack_of_memory():
    import tensorflow as tf

    with pytest.raises(tf.errors.OpError) as raised:
        tf.ones([2**58])  # more than can be addressed, so nothing is allocated
    assert is_out_of_memory(raised.value)


def test_xlas_error_is_known_for_a_lack_of_memory():
    assert is_out_of_memory(RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."))
    assert not is_out_of_memory(RuntimeError("shapes differ"))


@pytest.mark.parametrize(
    ("version", "file"), [(2, "pod/app/memory.events"), (1, "pod/app/memory.oom_control")]
)
def test_the_kernels_count_of_kills_is_read(container, version, file):
    container(version, {file: "oom_kill_disable 0\noom_kill 3\n"})
    assert cgroups.oom_kills() == 3


def test_this_machines_limit_is_named_only_for_a_kill_on_it(container):
    container(2, {"pod/memory.max": GB // 4})
    assert "container" not in memory.killed_for_memory(Grant())
    assert "Raise the container's memory limit from 0.2 GB" in memory.killed_for_memory(
        Grant(), on_this_machine=True
    )


def test_a_worker_describes_itself_and_a_kill_for_memory_is_told_from_another(container):
    events = container(2, {"pod/app/memory.events": "oom_kill 3\n"}) / "pod/app/memory.events"
    grant = Grant(cores=1, memory=2 * GB, memory_setting=OVERHEAD)
    pool = Pool(get_engine(with_grant(grant)).plan(), {})
    try:
        news, reasons = pool.subscribe(), []
        for count in (3, 4):
            link = news.get(timeout=120).link
            link.send(Inspect(0, vars))
            described = news.get(timeout=120).message.value
            events.write_text(f"oom_kill {count}\n")
            os.kill(link.place.pid, signal.SIGKILL)
            reasons.append(news.get(timeout=120).reason)
    finally:
        pool.close()
    assert described == {
        "host": link.place.host,
        "device": link.place.device,
        "threads": 1,
        "memory": 2 * GB,
        "memory_source": OVERHEAD,
        "faults": (),
    }
    assert reasons[0].startswith("was killed by signal 9")
    assert f"because memory ran out. Raise {OVERHEAD} from 2.0 GB to 4g." in reasons[1]


UNDER_A_LIMIT = """
import resource
from cerebro.backend import LocalBackend
from cerebro.backend.base import get_engine
from cerebro.backend.pool import Pool

plan = get_engine(LocalBackend(1)).plan()
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))  # as PySpark does
print(Pool(plan, {"keras": {"keras_backend": "tensorflow"}}).subscribe().get(timeout=120).reason)
"""


@on_linux
@pytest.mark.slow
def test_a_limit_on_the_address_space_is_named_when_tensorflow_cannot_load():
    reason = subprocess.check_output([sys.executable, "-c", UNDER_A_LIMIT], text=True)
    assert "libtensorflow" in reason or "MemoryError" in reason
    assert "address space is limited to 1.0 GB, by spark.executor.pyspark.memory" in reason
