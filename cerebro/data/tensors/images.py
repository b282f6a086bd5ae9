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
_DIMMEST_MASK = 16  # a darker one holds the numbers of classes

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
        is_mask: Whether it is a label from 0 to 1, whose file may have just those two values.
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
    is_mask: bool | None = None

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
            image = _decode(file, form, keeps_depth=not form.library and "float" in dtype)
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


def _decode(file: bytes, form: ImageForm, keeps_depth: bool) -> Any:
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(file), formats=_list_formats()) as opened:
        if not form.library:  # a large JPEG is decoded smaller, at least twice what is needed
            side = round(2 * max(form.height, form.width) / (form.crop or 1))
            opened.draft(None, (side, side))
        require_one_frame(opened)
        is_deep = any(";16" in str(tile[3]) for tile in opened.tile)
        image = ImageOps.exif_transpose(opened)
    if form.is_mask:
        image = _whiten_ones(image)
    if white := _WHITE.get(image.mode.partition(";")[0]):
        image = _scale_to_255(image, white)
        if keeps_depth and form.channels != 4:
            return image
        image = Image.fromarray(np.rint(np.asarray(image)).astype("uint8"))
    if is_deep and 0 < np.asarray(image.convert("RGB")).max() <= 16:
        raise ValueError("it uses 12 of its 16 bits at most, and 8 would keep 17 levels of those")
    if form.channels != 4 and image.has_transparency_data:
        image = _put_on_ground(image.convert("RGBA"))
    return image.convert(MODES[form.channels])


def require_one_frame(image: Any) -> None:
    """Raises a `ValueError` for a stack or an animation. A thumbnail or a depth map is no frame."""
    if image.format != "MPO" and getattr(image, "is_animated", False):
        size = image.size
        image.seek(1)
        if image.size == size:
            raise ValueError(f"it has {image.n_frames} frames, and the model takes one")
        image.seek(0)


def _whiten_ones(mask: Any) -> Any:
    """A mask of 0 and 1 becomes black and white. In a palette, those are the colours' numbers."""
    from PIL import Image

    if mask.mode == "P" and not np.ptp(np.asarray(mask.convert("RGB")), axis=-1).any():
        mask = mask.convert("L")  # a palette of greys
    values = np.asarray(mask)
    values = values[..., :3].max(axis=-1) if values.ndim > 2 else values
    if mask.mode == "F" or values.max() >= _DIMMEST_MASK:
        return mask
    if values.max() > 1:
        raise ValueError(
            f"as a binary mask it must be black and white, or 0 and 1, but it has {values.max()}"
        )
    return Image.fromarray(values.astype("uint8") * 255)


def _put_on_ground(image: Any) -> Any:
    """Shows an image that is partly clear on white; or on black, if all that it shows is white."""
    from PIL import Image

    values = np.asarray(image)
    if values[..., 3].min() == 255:
        return image
    is_white = values[values[..., 3] > 0, :3].min(initial=255) >= 240
    return Image.alpha_composite(
        Image.new("RGBA", image.size, "black" if is_white else "white"), image
    )


def _resize(form: ImageForm, image: Any) -> Array:
    from PIL import ImageOps

    size = form.width, form.height
    if form.crop is None:
        image = image.resize(size, form.resample)
    else:
        image = ImageOps.fit(image, size, form.resample, bleed=max(0, 1 - form.crop) / 2)
    plain = np.asarray(image).reshape(form.height, form.width, -1)
    plain = np.broadcast_to(plain, (form.height, form.width, form.channels))
    values: Array = (plain - np.array(form.mean, "float32")) / np.array(form.std, "float32")
    return values.transpose(2, 0, 1) if form.channels_first else values


def _scale_to_255(image: Any, white: int) -> Any:
    """Turns an image of over 8 bits into floats. `convert` would clip its values."""
    from PIL import Image

    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and not within 0 to {white}"
        )
    return Image.fromarray((values * (255 / white)).astype("float32"))


@cache
def _list_formats() -> list[str]:
    """All that Pillow reads but PostScript, which is a program that it would have run."""
    from PIL import Image

    Image.init()
    return [name for name in Image.ID if name != "EPS"]
