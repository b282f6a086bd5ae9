"""The parts of a fingerprint that stand for the builder and the space."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from cerebro.checks import listed
from cerebro.driver.fingerprints import VERSION, Parts
from cerebro.training import frameworks
from cerebro.usercode.bytecode import named_values
from cerebro.usercode.code import Builder, UserCode
from cerebro.usercode.digest import Digest, package_of
from cerebro.usercode.digest_format_1 import Format1Digest


def code_parts(code: UserCode, names: Iterable[str]) -> Parts:
    """Digests of the builder and the space, with the settings of the frameworks in `names`.

    It warns of state that it cannot read.
    """
    unseen: set[str] = set()

    def text(value: Any) -> str:
        digest = Digest(value, package_of(code.builder))
        unseen.update(digest.unseen)
        return digest.text

    parts = _parts(code, names, text)
    if unseen:
        warnings.warn(
            f"The builder or the space refers to objects of type {listed(sorted(unseen))}, whose "
            "state Cerebro cannot read. If one changes, give the search another name: it would be "
            "taken for the earlier one.",
            stacklevel=6,
        )
    return parts


def code_parts_in_format_1(code: UserCode, names: Iterable[str]) -> Parts:
    return _parts(code, names, lambda value: Format1Digest(value).text)


def is_same_builder(builder: Builder, names: Iterable[str], stored: Parts) -> bool:
    """Whether `builder` has the digest that the `stored` fingerprint has."""
    digest = partial(Digest, package=package_of(builder)) if VERSION in stored else Format1Digest
    return digest((builder, *frameworks.settings_of(names))).text == stored["builder"]


def _parts(code: UserCode, names: Iterable[str], text: Callable[[Any], str]) -> Parts:
    values: dict[str, Any] = {f"space:{path}": d for path, d in code.space.dimensions.items()}
    values |= {f"builder:{name}": value for name, value in named_values(code.builder).items()}
    values |= {"space": code.space.root, "builder": (code.builder, *frameworks.settings_of(names))}
    values |= {"scorer": code.scorer.fn} if code.scorer else {}
    return {key: text(value) for key, value in values.items()}
