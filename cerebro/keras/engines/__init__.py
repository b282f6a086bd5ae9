"""What differs between Keras's backends. Importing this loads none of them."""

import functools
import importlib
from typing import TYPE_CHECKING

from cerebro.keras.engines.choice import chosen_backend

if TYPE_CHECKING:
    from cerebro.keras.engines.base import Engine


@functools.cache
def current() -> "Engine":
    """The engine of this process's Keras, which is loaded if it has not been."""
    engine: Engine = importlib.import_module(f"{__name__}.{chosen_backend()}.engine").ENGINE
    return engine
