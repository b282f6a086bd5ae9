"""`cerebro export`: write a trial's model as its framework's own file."""

import sys
import warnings
from argparse import Namespace
from pathlib import Path

from cerebro.checks import listed
from cerebro.cli.chosen import chosen_model
from cerebro.cli.output import replacing
from cerebro.errors import ConfigError
from cerebro.training import frameworks
from cerebro.tune.trained import artifact_of


def main(arguments: Namespace) -> None:
    artifact = artifact_of(chosen_model(arguments))
    framework = frameworks.of_model(artifact)
    output = arguments.output or Path(f"{arguments.name}{framework.file_suffix}")
    if output.suffix != framework.file_suffix:
        raise ConfigError(f"--output must end in {framework.file_suffix}; got {output}.")
    with replacing(output) as path:
        path.write_bytes(framework.exported(artifact))
    signature = artifact.card.signature
    if signature.transformed:
        warnings.warn("The file lacks the transformation_fn that its inputs need.", stacklevel=1)
    sys.stdout.write(f"Wrote trial {artifact.trial} to {output}\n")
    for each in signature.outputs:
        if each.classes:
            sys.stdout.write(
                f'The classes of "{each.name}" are, in order: {listed(each.classes, 100)}\n'
            )
