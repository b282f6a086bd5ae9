"""Model selection for Keras and PyTorch by model hopping. Start at `cerebro.tune`."""

__version__ = "0.1.0"
