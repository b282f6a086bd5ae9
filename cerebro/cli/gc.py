"""`cerebro gc`: free what no search needs."""

from argparse import Namespace

from rich.filesize import decimal

from cerebro.checks import counted
from cerebro.cli.output import confirm, open_existing, say
from cerebro.driver.housekeeping import add_sizes, find_garbage, free


def main(arguments: Namespace) -> None:
    store = open_existing(arguments.store)
    garbage = find_garbage(store)
    for table, files in garbage.tables.items():
        say(f"{store.relative(table)}: a table that no search uses, {decimal(add_sizes(files))}")
    for name, files in garbage.batches.items():
        batches = counted(len(files), "joined part")
        say(f'Search "{name}": {batches} of its journal, {decimal(add_sizes(files))}')
    if not (garbage.tables or garbage.batches):
        say("There is nothing to free.")
    elif confirm(f"Delete these {decimal(garbage.size)}?", arguments.yes):
        garbage = free(store, garbage)
        say(f"Freed {decimal(garbage.size)}.")
    if garbage.obstacle:
        say(f"All prepared tables are kept. {garbage.obstacle}")
