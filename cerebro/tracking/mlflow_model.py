"""A trained model as an MLflow pyfunc. Logged models name this module, so it may not move."""

import json
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import to_arrow
from cerebro.layout import RECORDS, Column
from cerebro.models.artifact import ModelArtifact
from cerebro.models.card import ModelCard
from cerebro.models.predictions import list_predictions
from cerebro.models.saved import dump_model, load_model
from cerebro.tracking.mlflow_flavors import describe_flavors, make_forms
from cerebro.tracking.requirements import list_requirements
from cerebro.training.export.interface import describe_network
from cerebro.training.serving.child_process import call_in_child
from cerebro.training.serving.members import find_serving, load_predictor

_CONTENTS = "contents.json"
_TYPES = {"str": "string", "bytes": "binary", "bool": "boolean", "datetime64": "datetime"}

_log = logging.getLogger("cerebro")


def save(artifact: ModelArtifact, path: str) -> None:
    """Write the model to the folder `path`, in MLflow's format."""
    with tempfile.TemporaryDirectory(prefix="cerebro-") as folder:
        standalone, lack = call_in_child(make_forms, artifact, Path(folder))
        _save_pyfunc(standalone, path)
        if lack:
            _log.warning("MLflow's model loads only with mlflow.pyfunc. %s", lack)
        else:
            _add_own_flavor(artifact.card, Path(folder), Path(path))


def _save_pyfunc(artifact: ModelArtifact, path: str) -> None:
    signature = artifact.card.signature
    contents, files = dump_model(artifact)
    columns = signature.features
    inputs = [_spec(column.name, _dtype(column), len(column.shape)) for column in columns]
    outputs = [
        _spec(p.name, p.class_dtype or "float64", p.rank) for p in list_predictions(signature)
    ]
    with tempfile.TemporaryDirectory(prefix="cerebro-") as folder:
        data = Path(folder, "cerebro")
        data.mkdir()
        for name, content in files.items():
            (data / name).write_bytes(content)
        (data / _CONTENTS).write_text(json.dumps(contents))
        mlflow.pyfunc.save_model(
            path,
            loader_module=__name__,
            data_path=str(data),
            mlflow_model=Model(signature=ModelSignature(Schema(inputs), Schema(outputs))),
            metadata=json.loads(describe_network(artifact.signatures, artifact.weights)),
            pip_requirements=list_requirements(artifact),
        )


def _add_own_flavor(card: ModelCard, written: Path, folder: Path) -> None:
    """Lets `mlflow.keras` or `mlflow.pytorch` load the network. The pyfunc does without that."""
    for each in written.iterdir():
        shutil.move(each, folder)
    model = Model.load(str(folder))
    for name, settings in describe_flavors(card).items():
        model.add_flavor(name, **settings)
    model.save(str(folder / "MLmodel"))


class _Pyfunc:
    """A loaded model, with the `predict` that MLflow calls."""

    def __init__(self, artifact: ModelArtifact) -> None:
        find_serving(artifact).prefer(artifact.card)
        self._signature = artifact.card.signature
        self._predictor = load_predictor(artifact)

    def predict(self, model_input: Any, params: Any = None) -> Any:
        table = to_arrow(model_input, ColumnRequest(tuple(self._signature.input_columns), False))
        predicted = self._predictor.predict(table, list_predictions(self._signature))
        return predicted.to_pandas().set_axis(model_input.index)


def _load_pyfunc(path: str) -> _Pyfunc:
    """Load what `save` wrote. MLflow calls this, by its name."""
    files = {file.name: file.read_bytes() for file in Path(path).iterdir() if file.is_file()}
    return _Pyfunc(load_model(json.loads(files.pop(_CONTENTS)), files, path))


def _dtype(column: Column) -> str:
    """The column's type in pandas, where integers with gaps are floats."""
    if column.time == "instant":
        return "datetime64" if column.zone in (None, "", "UTC") else RECORDS  # MLflow drops zones
    return "float64" if column.missing and not column.is_text else column.dtype


def _spec(name: str, dtype: str, rank: int) -> Any:
    if dtype == RECORDS:
        return ColSpec(AnyType(), name)
    kind: Any = DataType[_TYPES.get(dtype) or ("long" if "int" in dtype else "double")]
    for _ in range(rank):
        kind = Array(kind)
    return ColSpec(kind, name)
