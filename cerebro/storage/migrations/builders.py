"""The builders that format 1 pickled. It knew only Keras, whose settings it called a session."""

import pickle
from dataclasses import replace
from typing import Any

from cerebro.training import frameworks
from cerebro.usercode.code import PackedCode


class PackedWithSession(PackedCode):
    """What format 1's `PackedCode` is unpickled as."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "session" in state:
            state["settings"] = (state.pop("session"),)
        vars(self).update(state)


def lacks_checksum(kept_builder: bytes) -> bool:
    return kept_builder.endswith(pickle.STOP)


def upgrade_kept_builder(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a server's `builder.pickle`, as they are today."""
    if fields["format"] > 1:
        return fields
    current: Any = frameworks.named("keras").settings()
    code = PackedCode(fields["content"], (replace(current, **fields["session"]),))
    return {"setup": {"keras": {"keras_backend": fields["backend"]}}, "code": code}
