"""Unpickling names that Cerebro no longer has."""

import sys

import pytest

from cerebro.storage.migrations import pickles


def test_a_class_that_is_gone_is_named():
    with pytest.raises(ImportError, match=r"cerebro\.gone"):
        pickles.loads(b"ccerebro.gone\nCache\n)R.")


def test_a_framework_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="torch"):
        pickles.loads(b"ccerebro.torch.frozen.module\nFrozen\n.")
