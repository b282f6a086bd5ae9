"""What a file that has the network alone says of the columns around it."""

import json
from collections.abc import Sequence

from cerebro.models.predictions import classes_of
from cerebro.models.signature import Signature
from cerebro.training.export.interface import as_json


def describe_network(signatures: Sequence[Signature]) -> str:
    """As JSON: each input's columns, each label's classes, and each fold's fills."""
    inputs = [wire.columns for wire in signatures[0].input_wires if not wire.lengths]
    fills = []
    for signature in signatures:
        columns = map(signature.columns.__getitem__, signature.input_columns)
        fills.append({column.name: column.fill for column in columns if column.fill is not None})
    description = {"inputs": inputs, "classes": classes_of(signatures[0]), "fills": fills}
    return json.dumps(description, default=as_json)
