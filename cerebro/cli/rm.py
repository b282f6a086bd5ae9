"""`cerebro rm`: delete a search."""

from argparse import Namespace

from rich.filesize import decimal

from cerebro.checks import counted, listed, suggestion
from cerebro.cli.output import confirm, open_existing, say
from cerebro.driver.housekeeping import add_sizes, find_garbage, remove_search
from cerebro.errors import ConfigError, Untimely
from cerebro.storage.search_folder import SearchFolder, search_names


def main(arguments: Namespace) -> None:
    store, name = open_existing(arguments.store), arguments.name
    folder = SearchFolder(store, name)
    if folder.is_locked():
        raise Untimely(f'"{name}" is running. Stop it first.')
    files = folder.list_files()
    if not files:
        names = search_names(store)
        raise ConfigError(
            f'{store.runs_path} has no search named "{name}".{suggestion(name, names)} '
            f"It has {listed(names)}."
        )
    say(f'Search "{name}" has {counted(len(files), "file")}, of {decimal(add_sizes(files))}.')
    if not confirm("Delete it, with all of its models?", arguments.yes):
        return
    remove_search(folder)
    say(f'Deleted "{name}".')
    if others := store.files(folder.root):
        say(f"Left in {folder.root}, since Cerebro did not write them: {listed(others, 5)}.")
    if size := find_garbage(store).size:
        say(f"cerebro gc would free {decimal(size)} more.")
