"""What a function's bytecode does, and which values it names."""

import dis
from bisect import bisect_left
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cerebro.usercode.modules import nested_code

_LAYOUT = ("NOP", "EXTENDED_ARG")  # these come and go with line breaks and docstrings
_NOTES = ("__firstlineno__", "__doc__")  # that a class's body stores


def instructions(code: CodeType) -> list[Any]:
    """The code's parameters, steps and handlers, with no trace of where in a file it stands."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _LAYOUT]
    notes = [n for n, s in enumerate(steps) if s.opname == "STORE_NAME" and s.argval in _NOTES]
    skipped = {*notes, *(n - 1 for n in notes)}
    steps = [step for n, step in enumerate(steps) if n not in skipped]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasconst:  # Python 3.11 gives no argval for the names of keywords
            return code.co_consts[step.arg or 0]
        return bisect_left(offsets, step.argval) if step.opcode in dis.hasjrel else step.argval

    handlers = [
        [bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [parameters, [step.opname for step in steps], list(map(argument, steps)), handlers]


def names_in(code: CodeType) -> list[str]:
    """The globals, attributes and imports that it names, in nested functions too."""
    return list(dict.fromkeys(name for block in nested_code(code) for name in block.co_names))


def global_values(function: FunctionType) -> dict[str, Any]:
    """The globals that it loads, in order."""
    blocks, space = nested_code(function.__code__), function.__globals__
    steps = (step for block in blocks for step in dis.get_instructions(block))
    names = (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return {name: space[name] for name in names if name in space and not name.startswith("__")}


def enclosed_values(function: FunctionType) -> list[Any]:
    """The variables of its closure. One that is not assigned yet is None."""
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    return values


def named_values(function: Any) -> dict[str, Any]:
    """The globals and the enclosed variables that a function names itself, less modules."""
    if not isinstance(function, FunctionType):
        return {}
    values = global_values(function)
    values |= zip(function.__code__.co_freevars, enclosed_values(function), strict=True)
    return {name: value for name, value in values.items() if not isinstance(value, ModuleType)}
