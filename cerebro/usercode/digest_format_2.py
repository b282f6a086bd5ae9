"""The digest that searches of format 2 know their builders and spaces by."""

from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from cerebro.usercode import bytecode
from cerebro.usercode.digest import Digest
from cerebro.usercode.states import state_of


class Format2Digest(Digest):
    """Goes by bytecode, and by its order. Its results must never change."""

    def _code(self, code: CodeType) -> list[Any]:
        return bytecode.instructions(code)

    def _order(self, names: Iterable[str]) -> list[str]:
        return list(names)

    def _members(self, kind: type) -> dict[str, Any]:
        members = vars(kind).items()
        return {k: v for k, v in members if callable(v) or not k.startswith(("__", "_abc_"))}

    def _enum_class(self, kind: type) -> Any:
        methods = (FunctionType, property, classmethod, staticmethod)
        return {name: value for name, value in vars(kind).items() if isinstance(value, methods)}

    def _state(self, value: Any) -> Any:
        return state_of(value, self.own_attributes(type(value)))
