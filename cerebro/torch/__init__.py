"""What a PyTorch builder returns. Importing this does not load PyTorch; using `Frozen` does."""

from typing import TYPE_CHECKING, Any

import numpy  # noqa: F401  (before pyarrow, as in cerebro.storage)

from cerebro.parallel.settings import DataParallel
from cerebro.torch.callbacks import Callback, EarlyStopping
from cerebro.torch.estimator import Estimator

if TYPE_CHECKING:
    from cerebro.torch.frozen.module import Frozen as Frozen

# Without `Frozen`, for which `import *` would have to load PyTorch.
__all__ = ["Callback", "DataParallel", "EarlyStopping", "Estimator"]


def __getattr__(name: str) -> Any:
    if name != "Frozen":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cerebro.torch.frozen.module import Frozen

    return Frozen
