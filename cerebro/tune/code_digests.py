"""The parts of a fingerprint that stand for the builder and the space."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from cerebro.checks import listed
from cerebro.driver.fingerprints import VERSION, Parts
from cerebro.keras.blueprint import UserCode
from cerebro.keras.estimator import Builder
from cerebro.keras.session import Session
from cerebro.usercode.bytecode import named_values
from cerebro.usercode.digest import Digest, package_of
from cerebro.usercode.digest_format_1 import Format1Digest


def code_parts(code: UserCode) -> Parts:
    """Warns of any object whose state cannot count."""
    unseen: set[str] = set()

    def text(value: Any) -> str:
        digest = Digest(value, package_of(code.builder))
        unseen.update(digest.unseen)
        return digest.text

    parts = _parts(code, text)
    if unseen:
        warnings.warn(
            f"The builder or the space refers to objects of type {listed(sorted(unseen))}, whose "
            "state Cerebro cannot read. If one changes, give the search another name: it would be "
            "taken for the earlier one.",
            stacklevel=4,
        )
    return parts


def code_parts_in_format_1(code: UserCode) -> Parts:
    return _parts(code, lambda value: Format1Digest(value).text)


def is_same_builder(builder: Builder, stored: Parts) -> bool:
    digest = partial(Digest, package=package_of(builder)) if VERSION in stored else Format1Digest
    return digest((builder, Session.current())).text == stored["builder"]


def _parts(code: UserCode, text: Callable[[Any], str]) -> Parts:
    values: dict[str, Any] = {f"space:{path}": d for path, d in code.space.dimensions.items()}
    values |= {f"builder:{name}": value for name, value in named_values(code.builder).items()}
    values |= {"space": code.space.root, "builder": (code.builder, Session.current())}
    return {key: text(value) for key, value in values.items()}
