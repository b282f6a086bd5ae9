"""What a PyTorch builder returns. Importing this does not load PyTorch."""

from cerebro.parallel.settings import DataParallel
from cerebro.torch.callbacks import Callback, EarlyStopping
from cerebro.torch.estimator import Estimator

__all__ = ["Callback", "DataParallel", "EarlyStopping", "Estimator"]
