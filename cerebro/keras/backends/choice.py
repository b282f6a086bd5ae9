"""Which backend Keras has or will have, and giving another process the same."""

import importlib.util
import json
import os
import sys
from pathlib import Path

from cerebro.errors import ConfigError

DEFAULT = "tensorflow"
BACKENDS = (DEFAULT, "jax")
"""The names of the Keras backends' packages here, and of the libraries that they need."""


def chosen_backend() -> str:
    """The Keras backend's name, found as Keras would, since a driver need not load Keras at all."""
    keras = sys.modules.get("keras")
    name = (
        keras.config.backend() if keras else os.environ.get("KERAS_BACKEND") or _read_configured()
    )
    if name not in BACKENDS:
        raise ConfigError(
            f'Cerebro trains on TensorFlow or JAX, but Keras\'s backend is "{name}". Set '
            "KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax before Keras is imported."
        )
    return str(name)


def adopt(backend: str) -> None:
    """Make the driver's backend this process's, whatever its own environment says."""
    keras = sys.modules.get("keras")
    if keras and keras.config.backend() != backend:
        raise ConfigError(
            f"The driver's Keras backend is {backend}, but this process has already loaded Keras "
            f"on {keras.config.backend()}, and Keras cannot change. Restart the executors, or set "
            "spark.python.worker.reuse=false."
        )
    if importlib.util.find_spec(backend) is None:
        raise ConfigError(
            f"The driver's Keras backend is {backend}, which {sys.executable} cannot import. "
            f"Install {backend} there, or set KERAS_BACKEND on the driver to one that it has."
        )
    os.environ["KERAS_BACKEND"] = backend


def prefer(backend: str) -> None:
    """Choose this backend, unless the user has chosen one or it is not installed."""
    if "keras" not in sys.modules and importlib.util.find_spec(backend):
        os.environ.setdefault("KERAS_BACKEND", backend)


def _read_configured() -> str:
    home = Path("~").expanduser()
    usual = (home if os.access(home, os.W_OK) else Path("/tmp")) / ".keras"
    file = Path(os.environ.get("KERAS_HOME", usual), "keras.json").expanduser()
    try:
        return str(json.loads(file.read_text()).get("backend", DEFAULT))
    except (OSError, ValueError):
        return DEFAULT
