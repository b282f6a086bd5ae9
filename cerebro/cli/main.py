"""Arguments, and exit statuses. Each command's module is imported only when it runs."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import cerebro
from cerebro.errors import CerebroError, ConfigError, DataError, Preempted

FAILED, BAD_INPUT, PREEMPTED, INTERRUPTED = 1, 2, 75, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "script":
        sys.stdout.write(f"{Path(cerebro.__file__).with_name('__main__.py')}\n")
        return 0
    warnings.showwarning = _show_warning
    importlib.import_module("numpy")  # before pyarrow, as in cerebro.storage
    try:
        importlib.import_module(f"cerebro.cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except CerebroError as error:
        from cerebro.jobs.terms import explain_for_job

        sys.stderr.write(f"cerebro: {explain_for_job(error)}\n")
        if isinstance(error, Preempted):
            return PREEMPTED
        return BAD_INPUT if isinstance(error, ConfigError | DataError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except OSError as error:
        sys.stderr.write(f"cerebro: {error}\n")
        return FAILED
    return 0


def _show_warning(
    message: Warning | str, category: type[Warning], *_: object, **__: object
) -> None:
    if not issubclass(category, DeprecationWarning | FutureWarning):
        from cerebro.jobs.terms import explain_for_job

        sys.stderr.write(f"cerebro: warning: {explain_for_job(message)}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cerebro",
        description="Choose the best of many Keras or PyTorch models by model hopping.",
        epilog="Exit status: 0 success, 1 failure, 2 bad job or data, 75 preempted, 130 Ctrl-C.",
    )
    parser.add_argument("--version", action="version", version=cerebro.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    run = command("run", "Run a job file. Run again, it resumes or returns the finished result.")
    run.add_argument("job", type=Path, help="a TOML file")
    run.add_argument("--name", help="the search's name, in place of the job's")
    run.add_argument("--warm-start", metavar="NAME", help="an earlier search to learn from")
    run.add_argument(
        "--dry-run", action="store_true", help="check the job and its data, and show the trials"
    )
    run.add_argument("--quiet", action="store_true", help="show no progress")

    check = command("check", "Start a job's workers, and report what each has and reaches.")
    check.add_argument("job", type=Path, help="a TOML file")
    check.add_argument(
        "--timeout", type=float, default=50, metavar="SECONDS", help="how long to wait for workers"
    )

    show = command("show", "List a store's searches, or rank one's trials, also while it runs.")
    predict = command("predict", "Score a table with a search's best model.")
    export = command("export", "Write a search's best model, to run without Cerebro.")
    for each in (show, predict, export):
        each.add_argument("store", help="a folder or a URI")
        each.add_argument("name", nargs="?" if each is show else None, help="the search's name")
    show.add_argument("--trial", type=int, metavar="ID", help="show this trial's history and error")
    for each in (run, check, show):
        each.add_argument("--json", action="store_true", help="print only JSON on standard output")

    predict.add_argument("data", help="a file or a folder: Parquet, CSV, JSON, Delta or images")
    predict.add_argument("--format", choices=["csv", "delta", "images"], help="needed for images")
    predict.add_argument("--sep", help="a CSV file's separator")
    predict.add_argument("--encoding", help="a CSV file's encoding, such as cp1251")
    predict.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="its decimal mark")
    predict.add_argument(
        "--dayfirst", action=argparse.BooleanOptionalAction, help="whether 01/02 is 1 February"
    )
    predict.add_argument(
        "--names", type=lambda text: text.split(","), help="as in a,b,c, if it has no header"
    )
    predict.add_argument(
        "-o", "--output", type=Path, help="a .csv, .jsonl or .parquet file; else CSV is printed"
    )
    export.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a folder (Keras) or a .pt2 file (PyTorch) for the whole model, from columns to "
        "classes; a .keras or .safetensors file for the network alone. By default it is NAME, "
        "as the second only if the network is the whole model. A model of transformers or peft "
        "is by default the folder that from_pretrained loads",
    )
    for each in (predict, export):
        each.add_argument("--trial", type=int, metavar="ID", help="use this trial, not the best")
        each.add_argument(
            "--estimator", metavar="FILE:FUNCTION", help="the builder, for a model that needs it"
        )

    rm = command("rm", "Delete a search that is not running, with its models and logs.")
    gc = command("gc", "Free the prepared tables and other files that no search needs.")
    for each in (rm, gc):
        each.add_argument("store", help="a folder or a URI")
        each.add_argument("--yes", action="store_true", help="delete without asking")
    rm.add_argument("name", help="the search's name")

    serve = command("serve", "Run and steer searches over HTTP, and show them in a dashboard.")
    serve.add_argument("store", help="a folder or a URI; it is created if it is missing")
    serve.add_argument("--port", type=int, default=8642, help="8642 by default; 0 for any free one")
    serve.add_argument("--host", default="127.0.0.1", help="where to listen; loopback by default")
    serve.add_argument(
        "--root",
        action="append",
        default=[],
        help="a folder or a URI that builders and data may come from, beside the current folder",
    )
    serve.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="ADDRESS",
        help="a Spark master, Dask scheduler or MLflow server that jobs may name",
    )

    command("script", "Print the path of the file to give to spark-submit.")
    return parser
