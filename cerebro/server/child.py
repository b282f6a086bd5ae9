"""The process that runs one search for the server, and passes actions on to it.

A process of its own keeps one job's modules, framework settings and crashes from the next.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from cerebro.driver.interrupts import interruptible
from cerebro.driver.resuming.fingerprints import Fingerprint
from cerebro.errors import CerebroError, Preempted
from cerebro.jobs import assembly, schema
from cerebro.jobs.builders import ScorerFunctions, load_builder, load_scorer
from cerebro.jobs.terms import explain_for_job
from cerebro.server import kept_builder
from cerebro.server.stored_job import MARK
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder
from cerebro.tune.background import Background
from cerebro.tune.result import ModelSelectionResult
from cerebro.tune.search import get_definition
from cerebro.usercode.code import Builder, PackedCode
from cerebro.usercode.quiet import quiet_import

READY, ANSWER, ENDED = "ready", "answer", "ended"


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    server, failure = Connection(descriptor), None
    try:
        with interruptible(lambda: ""):
            threading.Thread(target=_exit_with_server, daemon=True).start()
            _run(server, *server.recv())
    except (Preempted, EOFError, ConnectionError):
        pass
    except CerebroError as error:
        failure = explain_for_job(error)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(ConnectionError):
        server.send((ENDED, failure))


def _exit_with_server() -> None:
    """Send this process SIGTERM when the server has gone."""
    os.read(sys.stdin.fileno(), 1)  # returns only when the server has gone
    os.kill(os.getpid(), signal.SIGTERM)


def _run(
    server: Connection, job: schema.Job, home: Path, mark: str, begun: bool, kept: bool
) -> None:
    """Run the job's search until it has no more to do.

    A search keeps the builder and the rows that it began with, whatever becomes of the files.
    Under another Python its builder is not `kept`: that is loaded anew, and must be unchanged.
    """
    folder = SearchFolder(OpenStore(job.store), str(job.name))
    packed = kept_builder.take_up(folder) if kept else None
    builder, scoring = _unpack_functions(packed) if packed else _load_functions(job, home)
    with assembly.open_backend(job, 1) as backend:
        definition = get_definition(assembly.make_search(job, home, builder, backend, 0, scoring))
        launch = definition.launch(ModelSelectionResult)
        launch.overwrite = False  # the server has seen to that, as it took the job
        if packed:
            launch.packed, launch.fingerprint = packed, Fingerprint({})
        if begun:
            background = Background(launch, launch.stored_rows, 0)
        else:
            launch.fingerprint.parts[MARK] = mark
            kept_builder.keep(folder, launch.packed, launch.setup)
            data, held_out = assembly.make_tables(job, home)
            if data:
                provider = definition.make_provider(data, held_out)
            else:
                provider = definition.make_default_provider()
            background = Background(launch, provider, 0)
        try:
            _pass_actions(server, background)
        finally:
            background.leave()
    if error := background.error:
        raise error if isinstance(error, CerebroError) else CerebroError(repr(error))


def _load_functions(job: schema.Job, home: Path) -> tuple[Builder, ScorerFunctions]:
    builder = load_builder(job.estimator, home)
    return builder, load_scorer(job.search.scorer, job.search.predict, home)


def _unpack_functions(packed: PackedCode) -> tuple[Builder, ScorerFunctions]:
    with quiet_import():
        code = packed()
    return code.builder, (code.scorer.fn, code.scorer.predict) if code.scorer else (None, None)


def _pass_actions(server: Connection, background: Background) -> None:
    """Tell the server when the search takes actions, and answer each until it is idle."""
    while not background.idle and not background.steerable:
        time.sleep(0.05)
    if not background.idle:
        server.send((READY, None))
    while not background.idle:
        if server.poll(0.05):
            action = server.recv()
            try:
                server.send((ANSWER, background.act(action)))
            except CerebroError as error:
                server.send((ANSWER, error))
