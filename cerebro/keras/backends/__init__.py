"""What differs between Keras's backends. Importing this loads none of them."""

import functools
import importlib
from typing import TYPE_CHECKING

from cerebro.keras.backends.choice import chosen_backend

if TYPE_CHECKING:
    from cerebro.keras.backends.base import KerasBackend


@functools.cache
def current() -> "KerasBackend":
    """The backend of this process's Keras, which is loaded if it has not been."""
    backend: KerasBackend = importlib.import_module(
        f"{__name__}.{chosen_backend()}.backend"
    ).BACKEND
    return backend
