"""Writing a stored model's folder for `from_pretrained`, which needs no builder."""

import io
import json
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

from cerebro.errors import ConfigError
from cerebro.models.card import PRETRAINED_FILE
from cerebro.models.stored_model import StoredModel

ADAPTER_CONFIG = "adapter_config.json"


class Recipe(NamedTuple):
    """What is left to do with the folder in a model's zip file, whose comment it is.

    Attributes:
        tied: For a whole model, the tensors of its own file to leave out. None for an adapter.
        prefix: What to take off the names of those that stay.
        processor_of: The name of the model whose tokenizer to add, if the trial showed none.
        failure: Why the folder could not be made.
    """

    tied: list[str] | None = None
    prefix: str = ""
    processor_of: str | None = None
    failure: str | None = None


def write_folder(stored: StoredModel, path: Path) -> None:
    """Adds the model's files to the folder, in place of any that have the same names."""
    archive = zipfile.ZipFile(io.BytesIO(stored.file(PRETRAINED_FILE) or b""))
    recipe = Recipe(**json.loads(archive.comment))
    if recipe.failure:
        raise ConfigError(
            f"The trained model's own save_pretrained failed: {recipe.failure}. Mend that in the "
            "module that .torch() gives, and call its save_pretrained."
        )
    other = "config.json" if recipe.tied is None else ADAPTER_CONFIG
    if path.is_file() or (path / other).exists():
        what = "is a file" if path.is_file() else f"has another kind of model's {other}"
        raise ConfigError(f"{path} {what}, so from_pretrained would not load this. Give another.")
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".cerebro-", dir=path) as scratch:
        archive.extractall(scratch)
        if recipe.tied is not None:
            _write_weights(stored, recipe, Path(scratch, "model.safetensors"))
        if recipe.processor_of is not None:
            _add_processor(recipe.processor_of, Path(scratch))
        for file in [each for each in Path(scratch).rglob("*") if each.is_file()]:
            target = path / file.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


def _write_weights(stored: StoredModel, recipe: Recipe, path: Path) -> None:
    import safetensors.torch

    content = stored.file(stored.model_file)
    if content is None:
        raise ConfigError(f"The model has no weights to write. {stored.card().unsaved}")
    tensors = safetensors.torch.load(content)
    del content
    tensors = {name.removeprefix(recipe.prefix): each for name, each in tensors.items()}
    for name in recipe.tied or ():
        del tensors[name]
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def _add_processor(name: str, folder: Path) -> None:
    from cerebro.torch.hugging_face.pretrained.processors import copy_processor

    if not (name and copy_processor(name, folder)):
        warnings.warn(
            "The folder has no tokenizer, since the trial showed none and none loads by its "
            "model's name. Save yours there, with its own save_pretrained.",
            stacklevel=1,
        )
