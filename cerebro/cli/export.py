"""`cerebro export`: write a trial's whole model, or its network as its framework's own file."""

import sys
import warnings
from argparse import Namespace
from pathlib import Path

from cerebro.checks import listed
from cerebro.cli.chosen import choose_model
from cerebro.cli.output import replace_when_written
from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.training.export.exporting import names_another_format
from cerebro.training.serving.members import dump_network, find_serving
from cerebro.tune.trained import get_artifact, is_pretrained


def main(arguments: Namespace) -> None:
    model = choose_model(arguments)
    folder = arguments.output or Path(arguments.name)
    if is_pretrained(model) and not names_another_format(folder, ""):
        model.save_pretrained(folder)
        sys.stdout.write(f"Wrote the model to {folder}, as a folder for from_pretrained\n")
        return
    artifact = get_artifact(model)
    serving = find_serving(artifact)
    form, suffix = serving.export_form, serving.file_suffix
    output = arguments.output
    if output is None:  # the network's own file will do only if that is the whole model
        output = Path(arguments.name + (form.suffix if form and _left_out(artifact) else suffix))
    if output.suffix == suffix:
        _write_network(artifact, output)
    elif form is None or names_another_format(output, form.suffix):
        whole = f", or name {form.title}, such as best{form.suffix}" if form else ""
        raise ConfigError(f"--output must end in {suffix}{whole}; got {output}.")
    else:
        try:
            model.export(output)
        except ConfigError as error:
            if arguments.output:
                raise
            raise ConfigError(
                f"{error}\nFor the network alone, pass -o {arguments.name}{suffix}"
            ) from error
        sys.stdout.write(f"Wrote trial {artifact.trial} to {output}, as {form.title}\n")


def _write_network(artifact: ModelArtifact, output: Path) -> None:
    serving, signature = find_serving(artifact), artifact.card.signature
    with replace_when_written(output) as path:
        path.write_bytes(dump_network(artifact))
    if lacking := _left_out(artifact):
        form, remedy = serving.export_form, ""
        if form:
            whole = output.with_suffix(form.suffix)
            remedy = f" For the whole model, as {form.title}, pass -o {whole}"
        warnings.warn(
            f"The file has the network alone, and lacks {'; '.join(lacking)}.{remedy}", stacklevel=1
        )
    sys.stdout.write(f"Wrote trial {artifact.trial} to {output}\n")
    if len(artifact.members) > 1:
        sys.stdout.write(f"It has {len(artifact.members)} folds, whose outputs are averaged\n")
    for wire in signature.input_wires:
        if len(wire.columns) > 1:
            sys.stdout.write(f"An input has, side by side: {listed(wire.columns, 100)}\n")
    for each in signature.outputs:
        if each.classes:
            sys.stdout.write(
                f'The classes of "{each.name}" are, in order: {listed(each.classes, 100)}\n'
            )


def _left_out(artifact: ModelArtifact) -> list[str]:
    """What `transform` does around the network."""
    signature = artifact.card.signature
    columns = signature.features
    steps = {
        "the codes or the standardizing of": list(signature.encodings),
        "the fill for missing values in": [c.name for c in columns if c.fill is not None],
        "the dropping of rows with missing values in": [c.name for c in columns if c.drop],
        "the decoding of the images in": signature.image_columns,
        "the counting of days in": [c.name for c in columns if c.time],
        "the padding of": [c.name for c in columns if c.ragged],
        "the names of the classes of": [
            n for o in signature.outputs if o.classes for n in o.labels
        ],
    }
    function = find_serving(artifact).name_preprocessing(artifact.card)
    lacking = [f"{step} {listed(names, 5)}" for step, names in steps.items() if names]
    return [function, *lacking] if function else lacking
