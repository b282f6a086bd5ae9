"""The Spark ML pipelines and MLflow models of formats 1 and 2.

They hold the builder, the checkpoint's variables and the check rows. A pipeline names each part by
its kind, and MLflow by a file's name. The parts of later folds begin with "fold1-", and so on.
"""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from cerebro.models.artifact import Member, ModelArtifact
from cerebro.models.card import ModelCard
from cerebro.storage.checksums import verified
from cerebro.storage.migrations import pickles

_KINDS = {"model": "archive", "builder": "rebuild"}  # the stems that are not their part's kind


def read_old_model(
    contents: Mapping[str, Any], files: Mapping[str, bytes], path: str
) -> ModelArtifact:
    """Reads the model, with the checksums that format 2 added."""
    parts, paths = {}, {}
    for file, content in files.items():
        fold, dash, stem = PurePosixPath(file).stem.rpartition("-")
        part = fold + dash + _KINDS.get(stem, stem)
        parts[part], paths[part] = content, f"{path}/{file}"
    for part, checksum in contents.get("checksums", {}).items():
        verified(paths.get(part, path), parts.get(part, b""), checksum)
    count = sum(part.endswith("card") for part in parts)
    members = []
    for fold in ["", *(f"fold{number}-" for number in range(1, count))]:
        builder = parts.get(f"{fold}rebuild")
        member = Member(
            contents["trial"],
            ModelCard.loads(parts[f"{fold}card"], paths[f"{fold}card"]),
            model_file=parts.get(f"{fold}archive"),
            check_rows=parts.get(f"{fold}probe"),
            variables=parts.get(f"{fold}variables", b""),
            rebuild=pickles.loads(builder) if builder else None,
        )
        members.append(member)
    return ModelArtifact.weigh_equally(members)
