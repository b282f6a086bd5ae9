"""What a function's source says, in a form that every version of Python agrees on."""

import ast
import linecache
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from cerebro.usercode.bytecode import instructions
from cerebro.usercode.modules import nested_code

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_LAYOUT = ("ctx", "kind", "type_comment")


def read_definition(code: CodeType) -> str:
    """A function's parameters and statements, without comments, docstrings or positions.

    Its bytecode stands in if it has no source, or if its file has been edited since it was run.
    """
    return _read_definition(code.co_filename, code)


@lru_cache(4096)
def _read_definition(file: str, code: CodeType) -> str:
    with suppress(SyntaxError, ValueError):
        source = "".join(linecache.getlines(file))
        # A notebook's cell has no file, and never changes.
        twin = _find_twin(code, source) if Path(file).is_file() else code
        if twin and (node := find_node(twin, source)):
            return repr([_describe(node.args), _describe(node.body)])
    return _disassemble(code)


def _find_twin(code: CodeType, source: str) -> CodeType | None:
    """The function in `source` that compiles to the same steps as `code`."""
    steps = _disassemble(code)
    namesakes = (block for block in _compile(source) if block.co_qualname == code.co_qualname)
    return next((block for block in namesakes if _disassemble(block) == steps), None)


def find_node(code: CodeType, source: str) -> Definition | None:
    """The code's definition; of several lambdas on one line, the innermost that holds it all."""
    found = _index(source).get((code.co_name, code.co_firstlineno), [])
    if len(found) > 1:
        starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]
        found = [node for node in found if all(_holds(node, start) for start in starts)]
    return found[-1] if found else None


def _holds(node: Definition, position: tuple[Any, Any]) -> bool:
    return (node.lineno, node.col_offset) < position < (node.end_lineno, node.end_col_offset)


@lru_cache(32)
def _compile(source: str) -> list[CodeType]:
    return list(nested_code(compile(source, "<source>", "exec", dont_inherit=True)))


@lru_cache(32)
def _index(source: str) -> dict[tuple[str, int], list[Definition]]:
    """The functions by name and first line, outer ones first. A decorator's line counts."""
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, Definition):
            first = [*getattr(node, "decorator_list", ()), node][0]
            found.setdefault((getattr(node, "name", "<lambda>"), first.lineno), []).append(node)
    return found


def _describe(node: Any) -> Any:
    """A syntax tree as lists. Empty fields are left out, since later Pythons add some."""
    if isinstance(node, list):
        return [_describe(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.JoinedStr):  # Python 3.12 puts empty texts into formats
        return ["f", _describe([part for part in node.values if getattr(part, "value", 0) != ""])]
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _LAYOUT]
    filled = {name: _describe(value) for name, value in fields if value not in (None, [])}
    return [type(node).__name__, filled]


def _is_docstring(node: Any) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
    return False


def _disassemble(code: CodeType) -> str:
    parameters, names, arguments, handlers = instructions(code)
    return repr([parameters, names, list(map(_spell, arguments)), handlers])


def _spell(argument: Any) -> Any:
    if isinstance(argument, CodeType):
        return _disassemble(argument)
    return sorted(map(repr, argument)) if isinstance(argument, frozenset) else argument
