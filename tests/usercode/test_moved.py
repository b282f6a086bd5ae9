"""Unpickling names that Cerebro no longer has."""

import sys

import pytest

from cerebro.usercode import moved


def test_a_class_that_is_gone_is_named():
    with pytest.raises(ImportError, match=r"cerebro\.gone"):
        moved.loads(b"ccerebro.gone\nCache\n)R.")


def test_a_framework_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="torch"):
        moved.loads(b"ccerebro.torch.frozen.module\nFrozen\n.")
