"""The parts of a fingerprint that stand for the builder and the space."""

from collections.abc import Iterable
from typing import Any

from cerebro.driver.fingerprints import Parts
from cerebro.storage.formats import FORMAT
from cerebro.training import frameworks
from cerebro.usercode.bytecode import named_values
from cerebro.usercode.code import UserCode
from cerebro.usercode.digest import Digest, package_of
from cerebro.usercode.digest_format_1 import Format1Digest
from cerebro.usercode.digest_format_2 import Format2Digest


def code_parts(code: UserCode, names: Iterable[str], version: int = FORMAT) -> Parts:
    """Digests of the builder and the space, with the settings of the frameworks in `names`.

    `version` is the format of the fingerprint that they are for.
    """
    values: dict[str, Any] = {f"space:{path}": d for path, d in code.space.dimensions.items()}
    values |= {f"builder:{name}": value for name, value in named_values(code.builder).items()}
    values |= {"space": code.space.root, "builder": (code.builder, *frameworks.settings_of(names))}
    values |= {"scorer": code.scorer.fn} if code.scorer else {}
    if version == 1:
        return {key: Format1Digest(value).text for key, value in values.items()}
    digest = Format2Digest if version == 2 else Digest
    return {key: digest(value, package_of(code.builder)).text for key, value in values.items()}
