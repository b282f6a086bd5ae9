"""All that a program may be written against, a line each. Run it to print api.txt."""

import argparse
import dataclasses
import importlib
import inspect
import sys
import tempfile
import typing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from pydantic import BaseModel

import cerebro
from cerebro import events
from cerebro.backend.checkup import CheckReport, WorkerReport
from cerebro.cli import main
from cerebro.data.prepare.prepared import RowCounts
from cerebro.data.summary import ColumnSummary, Summary
from cerebro.jobs import schema as job
from cerebro.jobs.reports import describe_trial, summarize_search
from cerebro.server import views
from cerebro.server.admission import Admission
from cerebro.server.app import create_app
from cerebro.space.dimensions import Choice, Range
from cerebro.tune import load_result
from cerebro.tune.ensembles.model import Ensemble
from cerebro.tune.judging.evaluation import Comparison
from cerebro.tune.live import LiveSearch
from cerebro.tune.trained import TrainedModel
from cerebro.tune.trial import Trial

MODULES = ("backend", "data", "errors", "keras", "storage", "torch", "tracking", "tune")
GIVEN = (
    CheckReport,
    ColumnSummary,
    Comparison,
    Ensemble,
    LiveSearch,
    Summary,
    TrainedModel,
    Trial,
    WorkerReport,
)
"""Users get these from other calls, and never make one."""


def exported():
    yield "cerebro.search", cerebro.search
    for module in (importlib.import_module(f"cerebro.{name}") for name in MODULES):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)
    yield "cerebro.torch.Frozen", frozen_class()


def frozen_class():
    """It is an `nn.Module`, so its file is run here with a stand-in for PyTorch."""
    torch = SimpleNamespace(nn=SimpleNamespace(Module=object))
    with mock.patch.dict(sys.modules, torch=torch):
        return importlib.import_module("cerebro.torch.frozen.module").Frozen


def members(kind):
    """Its methods and properties, less those that it has from Python."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("cerebro.")]
    protocols = ("__enter__", "__getitem__")
    names = {name for base in own for name in vars(base) if name[0] != "_" or name in protocols}
    found = {name: inspect.getattr_static(kind, name) for name in sorted(names)}
    return {n: m for n, m in found.items() if inspect.isfunction(m) or isinstance(m, property)}


def attributes(kind):
    """Those that its docstring promises."""
    section = inspect.getdoc(kind).partition("Attributes:\n")[2].partition("\n\n")[0]
    return [line.split(":")[0].strip() for line in section.splitlines() if line[4] != " "]


def signature(function):
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def python_lines():
    for name, value in (*exported(), *((kind.__name__, kind) for kind in GIVEN)):
        if not isinstance(value, type):
            yield name + signature(value)
        elif issubclass(value, Exception):
            yield f"{name} < {value.__base__.__name__}"
        else:
            made_by_users = value not in GIVEN and value.__name__ != "ModelSelectionResult"
            yield name + (signature(value) if made_by_users else "")
            yield from (f"  .{attribute}" for attribute in attributes(value))
            for label, member in members(value).items():
                yield f"  .{label}" + ("" if isinstance(member, property) else signature(member))
    yield from (f"{k.__name__}.sample_value{signature(k.sample_value)}" for k in (Choice, Range))
    yield f"RowCounts: {', '.join(RowCounts._fields)}"


def command_lines(parser, command="cerebro"):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield f"{command} {name}"
                yield from command_lines(inner, f"{command} {name}")
        elif action.dest != "help":
            yield f"{command} {' '.join(action.option_strings) or action.dest.upper()}"


def key_lines(table, prefix):
    for key, field in table.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        kinds += tuple(each for kind in kinds for each in typing.get_args(kind))
        inner = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)
        literals = [k for k in dict.fromkeys(kinds) if typing.get_origin(k) is typing.Literal]
        values = "".join(f" {value!r}" for kind in literals for value in typing.get_args(kind))
        yield prefix + key + values + (", required" if field.is_required() else "")
        if inner:
            yield from key_lines(inner, f"{prefix}{key}.")


def route_lines():
    with tempfile.TemporaryDirectory() as folder:
        schema = create_app(folder, Admission(Path(folder), [], []), "token").openapi()
    for path, methods in sorted(schema["paths"].items()):
        for method, route in methods.items():
            options = [p["name"] for p in route.get("parameters", ()) if p["in"] != "path"]
            yield " ".join([method.upper(), path, *options])
    for name, body in sorted(schema["components"]["schemas"].items()):
        if not hasattr(job, name):  # a job's tables are listed with its keys
            yield f"body {name}: {', '.join(body.get('properties', ()))}"


def output_lines():
    result = load_result(Path(__file__).with_name("format_1") / "store", "grid")
    state = result._state
    columns = result.to_pandas().drop(columns=list(result.trials[0].params))
    yield f"to_pandas: {', '.join(columns)}"
    yield f"--json search: {', '.join(summarize_search(result._stored_search.folder, state))}"
    yield f"--json trial: {', '.join(describe_trial(state, state.trials[0]))}"
    for name in ("FAILED", "BAD_INPUT", "PREEMPTED", "INTERRUPTED"):
        yield f"exit status {getattr(main, name)}"
    for name, kind in vars(events).items():
        if isinstance(kind, type) and issubclass(kind, events.Event) and not kind.__subclasses__():
            fields = [f.name for f in dataclasses.fields(kind) if f.name not in views._INTERNAL]
            yield f"event {name}: {', '.join(fields)}"


def lines():
    commands, keys = command_lines(main._parser()), key_lines(job.Job, "job ")
    return [*python_lines(), *commands, *keys, *route_lines(), *output_lines()]


if __name__ == "__main__":
    print(*lines(), sep="\n")
