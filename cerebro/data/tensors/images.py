"""Decoding a column of image files to the pixels that a model takes."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.errors import DataError

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_WHITE = {"I": 65535, "F": 1}  # in Pillow's modes of more than 8 bits

Process = Callable[[Any], Array]
"""Turns one of Pillow's images into a model's row."""

PROCESSORS: dict[str, Callable[["ImageForm"], Process]] = {}
"""By a library's name, what makes its own `Process`. A framework adds those of its models."""


@dataclass(frozen=True)
class ImageForm:
    """How a model takes an image.

    Attributes:
        crop: The share of the shorter side that is kept, at the centre. None stretches the whole.
            Only models that were stored in format 2 have one.
        resample: The number of one of Pillow's filters; 2 is bilinear.
        mean: With `std`, by channel: each value, from 0 to 255, becomes (value - mean) / std.
        library: The one of the `PROCESSORS` that does all this instead.
        settings: That library's, as JSON.
        is_fraction: Whether that library is to leave the values from 0 to 1.
    """

    height: int
    width: int
    channels: int
    channels_first: bool = False
    crop: float | None = None
    resample: int = 2
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    library: str | None = None
    settings: str | None = None
    is_fraction: bool | None = None

    def as_fractions(self) -> "ImageForm":
        """The same form, with values from 0 to 1."""
        if self.library:
            return replace(self, is_fraction=True)
        return replace(self, mean=(0.0,), std=(255.0,))

    @property
    def shape(self) -> tuple[int, int, int]:
        plane = self.height, self.width
        return (self.channels, *plane) if self.channels_first else (*plane, self.channels)


def find_image_form(shape: tuple[int | None, ...]) -> ImageForm | None:
    """The form of rows of this shape, if they can hold an image. Two axes are a grey one."""
    match shape:
        case (int(height), int(width)):
            return ImageForm(height, width, 1)
        case (int(height), int(width), int(channels)) if channels in MODES:
            return ImageForm(height, width, channels)
        case (int(channels), int(height), int(width)) if channels in MODES:
            return ImageForm(height, width, channels, channels_first=True)
    return None


def pixels(files: Array, form: ImageForm, dtype: str, describe: Callable[[int], str]) -> Array:
    """A row for each file. Only one image at a time is held at its own size.

    `describe` names a file by its number, for the error if it cannot be read.
    """
    rows = np.empty((len(files), *form.shape), dtype)
    process = PROCESSORS[form.library](form) if form.library else partial(_resize, form)
    for number, file in enumerate(files):
        try:
            image = _decode(file, form)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            why = "its format is unknown" if "cannot identify" in str(error) else str(error)
            raise DataError(
                f"{describe(number)} cannot be read as an image: {why.rstrip('.')}. Mend or remove "
                "it."
            ) from error
        rows[number] = process(image)
    return rows


def _decode(file: bytes, form: ImageForm) -> Any:
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(file), formats=_list_formats()) as opened:
        if not form.library:  # a large JPEG is decoded smaller, at least twice what is needed
            side = round(2 * max(form.height, form.width) / (form.crop or 1))
            opened.draft(None, (side, side))
        return _reduce_to_8_bits(ImageOps.exif_transpose(opened)).convert(MODES[form.channels])


def _resize(form: ImageForm, image: Any) -> Array:
    from PIL import ImageOps

    size = form.width, form.height
    if form.crop is None:
        image = image.resize(size, form.resample)
    else:
        image = ImageOps.fit(image, size, form.resample, bleed=max(0, 1 - form.crop) / 2)
    plain = np.asarray(image).reshape(form.height, form.width, form.channels)
    values: Array = (plain - np.array(form.mean, "float32")) / np.array(form.std, "float32")
    return values.transpose(2, 0, 1) if form.channels_first else values


def _reduce_to_8_bits(image: Any) -> Any:
    """An image that `convert` can take. That would clip deeper values, and not scale them."""
    from PIL import Image

    if white := _WHITE.get(image.mode.partition(";")[0]):
        values = np.asarray(image)
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, and not within 0 to "
                f"{white}"
            )
        return Image.fromarray(np.rint(values * np.float32(255 / white)).astype("uint8"))
    return image.convert("RGBA") if "transparency" in image.info else image


@cache
def _list_formats() -> list[str]:
    """All that Pillow reads but PostScript, which is a program that it would have run."""
    from PIL import Image

    Image.init()
    return [name for name in Image.ID if name != "EPS"]
