"""`cerebro check`: start a job's workers, and report what each has and reaches."""

import sys
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import asdict

from cerebro.backend.checkup import CheckReport
from cerebro.checks import counted, positive_number
from cerebro.cli.output import only_json
from cerebro.errors import SearchFailed
from cerebro.jobs import assembly
from cerebro.jobs.builders import load_builder
from cerebro.jobs.terms import explain_for_job
from cerebro.storage import Store


def main(arguments: Namespace) -> None:
    with only_json() if arguments.json else nullcontext(None) as emit:
        timeout_s = positive_number("--timeout", arguments.timeout)
        job, folder = assembly.read_job(arguments.job), arguments.job.resolve().parent
        assembly.stand_in(job)
        builder = load_builder(job.estimator, folder)
        store = Store(assembly.resolve_path(job.store, folder))
        try:
            with assembly.open_backend(job, verbose=0) as backend:
                report = backend.check(store, builder, timeout_s=timeout_s)
        except SearchFailed as error:  # the cluster gave no session
            report = CheckReport((), (str(error),))
        if emit:
            emit({"ok": report.ok, **asdict(report)})
        else:
            sys.stdout.write(f"{explain_for_job(str(report))}\n")
    if not report.ok:
        raise SearchFailed(f"The check found {counted(len(report.faults), 'fault')}.")
