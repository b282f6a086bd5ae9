"""`cerebro export`."""

import sys
import warnings
from argparse import Namespace
from pathlib import Path

from cerebro.checks import listed
from cerebro.cli.chosen import chosen_model
from cerebro.cli.output import replacing
from cerebro.errors import ConfigError
from cerebro.keras.quiet import quiet_import


def main(arguments: Namespace) -> None:
    output = arguments.output or Path(f"{arguments.name}.keras")
    if output.suffix != ".keras":
        raise ConfigError(f"--output must end in .keras; got {output}.")
    bundle = chosen_model(arguments)._bundle
    with replacing(output) as path:
        with quiet_import():
            from cerebro.keras.loading import checked_archive

        path.write_bytes(checked_archive(bundle))
    signature = bundle.card.signature
    if signature.transformed:
        warnings.warn("The file lacks the transformation_fn that its inputs need.", stacklevel=1)
    sys.stdout.write(f"Wrote trial {bundle.trial} to {output}\n")
    for each in signature.outputs:
        if each.classes:
            sys.stdout.write(
                f'The classes of "{each.name}" are, in order: {listed(each.classes, 100)}\n'
            )
