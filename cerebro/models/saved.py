"""A standalone model as the files that a Spark ML pipeline or an MLflow model keeps."""

from collections.abc import Mapping
from typing import Any

from cerebro.models.artifact import Member, ModelArtifact
from cerebro.models.card import ModelCard
from cerebro.storage.checksums import checksums, verified
from cerebro.storage.formats import require_format
from cerebro.storage.migrations.saved_models import read_old_model

FORMAT = 3


def dump_model(artifact: ModelArtifact) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Makes a table of contents, for JSON, and the files by name."""
    files: dict[str, bytes] = {}
    for number, member in enumerate(artifact.members):
        assert member.is_standalone
        own = {"card": member.card.dumps(), "model": member.model_file, "pickle": member.pickled}
        files |= {f"{number}.{kind}": content for kind, content in own.items() if content}
    trials = [member.trial for member in artifact.members]
    contents = {"format": FORMAT, "trials": trials, "weights": artifact.weights}
    return contents | {"checksums": checksums(files)}, files


def load_model(contents: Mapping[str, Any], files: Mapping[str, bytes], path: str) -> ModelArtifact:
    """Reads what `dump_model` made. `path` is the files' folder, for errors."""
    require_format(path, contents["format"], FORMAT)
    if contents["format"] < FORMAT:
        return read_old_model(contents, files, path)
    for name, checksum in contents["checksums"].items():
        verified(f"{path}/{name}", files.get(name, b""), checksum)
    members = []
    for number, trial in enumerate(contents["trials"]):
        card = ModelCard.loads(files[f"{number}.card"], f"{path}/{number}.card")
        model_file, pickled = files.get(f"{number}.model"), files.get(f"{number}.pickle")
        members.append(Member(trial, card, model_file, pickled=pickled))
    return ModelArtifact(tuple(members), tuple(contents["weights"]))
