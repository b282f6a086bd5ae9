"""The models that a cluster's process has loaded, so that its tasks load each only once."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictor import Predictor
from cerebro.training import frameworks
from cerebro.training.frameworks import Setup
from cerebro.training.serving.members import load_predictor
from cerebro.worker.gpus import share_gpu_memory, show_only_gpu
from cerebro.worker.imports import quick_imports

_lock = threading.RLock()
_loaded: dict[str, Predictor] = {}  # the one used last comes last


@contextmanager
def predictor(
    key: str,
    artifact: Callable[[], ModelArtifact],
    setup: Setup,
    threads: int | None,
    keep: int,
    gpus: Sequence[str] = (),
) -> Iterator[Predictor]:
    """The model with this key, loaded if it is not among the `keep` that were used last.

    One task predicts at a time, since a framework's state is global; it uses all the `threads`.

    `threads` is None in the user's own process, whose settings are left alone. `gpus` are the
    addresses that Spark has given the task.
    """
    with _lock, ExitStack() as stack:
        if threads is not None:
            stack.enter_context(show_only_gpu(tuple(gpus)))
        found = _loaded.pop(key, None)
        if found is None:
            while len(_loaded) >= keep:
                del _loaded[next(iter(_loaded))]
            found = _load(artifact(), setup, threads)
        _loaded[key] = found
        if threads is not None:
            for name in setup:
                stack.enter_context(frameworks.named(name).using_threads(threads))
        yield found


def _load(artifact: ModelArtifact, setup: Setup, threads: int | None) -> Predictor:
    if threads is not None:
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads))
        os.environ.setdefault("PJRT_NPROC", str(threads))
        share_gpu_memory()
        frameworks.adopt(setup)
        with quick_imports():
            for name in setup:
                frameworks.named(name).load()
    return load_predictor(artifact)
