"""The models that an engine's process has loaded, so that its tasks load each only once."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cerebro.keras.bundle import Bundle
from cerebro.keras.engines.choice import adopt
from cerebro.keras.quiet import quiet_import
from cerebro.worker.devices import share_gpu_memory

_lock = threading.RLock()
_loaded: dict[str, Any] = {}  # the one used last comes last


@contextmanager
def predictor(
    key: str, bundle: Callable[[], Bundle], backend: str, threads: int | None, keep: int
) -> Iterator[Any]:
    """One task predicts at a time, since Keras's state is global; it uses all the `threads`.

    `threads` is None in the user's own process, whose settings are left alone.
    """
    with _lock:
        found = _loaded.pop(key, None)
        if found is None:
            while len(_loaded) >= keep:
                del _loaded[next(iter(_loaded))]
            found = _load(bundle(), backend, threads)
        _loaded[key] = found
        yield found


def _load(bundle: Bundle, backend: str, threads: int | None) -> Any:
    if threads is not None:
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads))
        os.environ.setdefault("PJRT_NPROC", str(threads))
        share_gpu_memory()
        adopt(backend)
    with quiet_import():
        from cerebro.keras.predictor import Predictor

    return Predictor(bundle)
