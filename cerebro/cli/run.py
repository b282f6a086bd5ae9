"""`cerebro run`: run a job file, or only check it."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from cerebro.checks import counted
from cerebro.cli.output import only_json
from cerebro.driver.interrupts import interruptible
from cerebro.errors import Preempted
from cerebro.jobs import assembly
from cerebro.jobs.builders import load_builder, load_scorer
from cerebro.jobs.reports import summarize_search
from cerebro.jobs.terms import explain_for_job
from cerebro.models.stored_model import StoredModel
from cerebro.tracking.display.progress import plain_console
from cerebro.tracking.display.standings import describe
from cerebro.tune.rehearsal.dry_run import DryRun, dry_run
from cerebro.tune.result import get_journal
from cerebro.tune.search import fit_or_default, get_definition


def main(arguments: Namespace) -> None:
    report: dict[str, Any] = dict.fromkeys(
        ("name", "status", "best_trial", "best_params", "best_score", "best_trials", "model_path")
    )
    report["status"] = "failed"  # until it is known to be anything else
    with only_json() if arguments.json else nullcontext(lambda _: None) as emit:
        try:
            with interruptible(lambda: "Run the job again to resume."):
                _run(arguments, report.update)
        except (Preempted, KeyboardInterrupt):
            report["status"] = "paused"
            raise
        except Exception as error:
            report["error"] = explain_for_job(error)
            raise
        finally:
            emit(report)


def _run(arguments: Namespace, report: Callable[[dict[str, Any]], None]) -> None:
    """Run or check the job, and give `report` each field of the JSON report once it is known."""
    job, folder = assembly.read_job(arguments.job), arguments.job.resolve().parent
    if arguments.name is not None:
        job = job.model_copy(update={"name": arguments.name})
    if arguments.warm_start is not None:
        search_table = job.search.model_copy(update={"warm_start": arguments.warm_start})
        job = job.model_copy(update={"search": search_table})
    report({"name": job.name})
    data, held_out = assembly.make_tables(job, folder)
    builder, verbose = load_builder(job.estimator, folder), int(not arguments.quiet)
    scoring = load_scorer(job.search.scorer, job.search.predict, folder)
    checked = assembly.make_search(job, folder, builder, assembly.stand_in(job), verbose, scoring)
    if arguments.dry_run:
        plan = dry_run(get_definition(checked), data, held_out)
        report({"status": "checked", **asdict(plan)})
        _show(plan, job.name, arguments.quiet)
        return
    with assembly.open_backend(job, verbose) as backend:
        search = assembly.make_search(job, folder, builder, backend, verbose, scoring)
        result = fit_or_default(search, data, held_out)
    search_folder, state = get_journal(result)
    for each in state.best.models if state.best else ():
        if each.folder:  # a later step may deploy it by its path, so check it
            model = StoredModel(search_folder, each.folder, each.checksums)
            model.file(model.model_file)
    summary = summarize_search(search_folder, state)
    report(summary)
    for path in filter(None, summary.get("fold_model_paths") or [summary["model_path"]]):
        plain_console(arguments.quiet).print(f"Model: {path}", soft_wrap=True)


def _show(plan: DryRun, name: str | None, quiet: bool) -> None:
    lines = [
        "The job, its data and the first trial's model are sound.",
        f"{plan.train_rows:,} training and {plan.val_rows:,} validation rows.",
        f"{counted(plan.trials, 'trial')} ({plan.schedule}): "
        f"about {counted(plan.epochs, 'epoch')} in all.",
        *(f"  trial {number}: {describe(params)}" for number, params in enumerate(plan.params)),
    ]
    if plan.trials > len(plan.params):
        lines.append(f"  and {plan.trials - len(plan.params):,} more")
    if plan.stored == "differs":
        lines.append(f'The store has another search named "{name}", which a run will delete.')
    elif plan.stored:
        outcome = "return its result" if plan.stored == "finished" else "go on with it"
        lines.append(f'The store has "{name}". If the data is the same, a run will {outcome}.')
    plain_console(quiet).print("\n".join(lines), soft_wrap=True)
