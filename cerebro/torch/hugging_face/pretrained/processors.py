"""A pretrained model's own tokenizer or image processor, found by the model's name."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import transformers
from PIL import Image

from cerebro.data.tensors.images import MODES, ImageForm, Process
from cerebro.errors import DataError

_WIDE_AND_TALL = (300, 200), (200, 300)


def copy_processor(name: str, folder: Path) -> bool:
    """Saves the tokenizer or the processor of a model's name. Returns whether it has one."""
    try:
        processor = transformers.AutoProcessor.from_pretrained(name)
    except (OSError, ValueError, ImportError):
        return False
    if hasattr(processor, "get_vocab") and len(processor) <= len(processor.all_special_ids):
        return False  # transformers makes up an empty one where it finds no files
    processor.save_pretrained(folder)
    return True


def read_image_processor(name: str, channels: int) -> ImageForm:
    """Makes a form that holds all of the image processor's settings, and so needs no hub later."""
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
    except OSError as error:
        raise DataError(
            f'The image processor of "{name}" cannot be found, and only that says how to prepare '
            "its images. Save it beside the model, or decode them in a collate_fn."
        ) from error
    settings = json.dumps([type(processor).__name__, json.loads(processor.to_json_string())])
    form = ImageForm(0, 0, channels, True, library="transformers", settings=settings)
    process = load_image_processor(form)
    shapes = {process(Image.new(MODES[channels], size)).shape for size in _WIDE_AND_TALL}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 3:
        raise DataError(
            f'The image processor of "{name}" does not give each image one size. Call it on a '
            "batch's images in a collate_fn."
        )
    return replace(form, height=shape[1], width=shape[2])


@cache
def load_image_processor(form: ImageForm) -> Process:
    name, settings = json.loads(form.settings or "")
    cls = getattr(transformers, name, None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.ImageProcessingMixin)):
        raise DataError(
            f"The model's images need {name}, which this release of transformers lacks. Install "
            "the one that it was trained with, or decode them in a collate_fn."
        )
    processor = cls.from_dict(settings)  # type: ignore[attr-defined]
    options = {"do_normalize": False} if form.is_fraction else {}
    return lambda image: processor(image, return_tensors="pt", **options).pixel_values[0].numpy()
