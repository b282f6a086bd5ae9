from cerebro.tune.shortcuts import search

__all__ = ["search"]
__version__: str
