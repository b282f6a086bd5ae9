"""How a PyTorch model takes an image. A module states no input, but timm's and transformers' do."""

import sys
from dataclasses import replace
from typing import Any

from cerebro.data.tensors.images import ImageForm
from cerebro.errors import DataError

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}  # Pillow's numbers

_COLLATE_FN = """
def collate(columns):
    opened = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in columns["{name}"]]
    pixels = np.stack([image.convert("RGB").resize((224, 224)) for image in opened])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, columns["{label}"]"""


def image_form(model: Any, name: str, label: str) -> ImageForm:
    """The form that the configuration of the model, or of the backbones within it, agree on."""
    forms = set(_list_forms(model))
    if len(forms) != 1:
        why = "its parts state different ones" if forms else "it is not from timm or transformers"
        raise DataError(
            f'Column "{name}" holds bytes, and the model states no one size for images, since '
            f"{why}. Decode them in a collate_fn, such as:"
            + _COLLATE_FN.format(name=name, label=label)
        )
    return forms.pop()


def _list_forms(module: Any) -> list[ImageForm]:
    if form := _read_timm(module) or _read_transformers(module):
        return [form]
    return [form for child in module.children() for form in _list_forms(child)]


def _read_timm(module: Any) -> ImageForm | None:
    """Reads `pretrained_cfg`, and the first layers, since `img_size` changes only those."""
    config = getattr(module, "pretrained_cfg", None)
    if not isinstance(config, dict) or "input_size" not in config:
        return None
    channels, *size = config["input_size"]
    size = getattr(getattr(module, "patch_embed", None), "img_size", None) or size
    channels = next(
        (m.in_channels for m in module.modules() if hasattr(m, "in_channels")), channels
    )
    crop = None if config.get("crop_mode") == "squash" else config.get("crop_pct") or 0.875
    resample = _FILTERS.get(config.get("interpolation", ""), _FILTERS["bilinear"])
    form = ImageForm(size[0], size[1], channels, True, crop, resample)
    return _normalize(form, config.get("mean", 0), config.get("std", 1))


def _read_transformers(module: Any) -> ImageForm | None:
    """A pretrained model goes by its image processor's settings, and another by its own size."""
    config = getattr(module, "config", None)
    if getattr(module, "main_input_name", None) != "pixel_values" or config is None:
        return None
    channels = getattr(config, "num_channels", 3)
    if not config.name_or_path:
        size = _parse_size(getattr(config, "image_size", None))
        return size and _normalize(ImageForm(*size, channels, True), 0.5, 0.5)
    processors = sys.modules["transformers"].ImageProcessingMixin
    try:
        settings = processors.get_image_processor_dict(config.name_or_path)[0]
    except OSError as error:
        raise DataError(
            f'The image processor of "{config.name_or_path}" cannot be found, and only that says '
            "how to prepare its images. Save it beside the model, or decode them in a collate_fn."
        ) from error
    return _read_processor(settings, channels)


def _read_processor(settings: dict[str, Any], channels: int) -> ImageForm | None:
    given = settings.get("size")
    size, crop = _parse_size(given), None
    if size is None:
        return None
    if settings.get("do_center_crop") and (cropped := _parse_size(settings.get("crop_size"))):
        size, crop = cropped, min(cropped) / min(size)
    elif settings.get("crop_pct"):  # ConvNeXt's and ResNet's processor crops only smaller images
        crop = settings["crop_pct"] if min(size) < 384 else None
    elif isinstance(given, dict) and "shortest_edge" in given:
        crop = 1.0
    form = ImageForm(*size, channels, True, crop, settings.get("resample", _FILTERS["bilinear"]))
    if not settings.get("do_normalize", True):
        return _normalize(form, 0, 1)
    return _normalize(form, settings.get("image_mean", 0.5), settings.get("image_std", 0.5))


def _parse_size(size: Any) -> tuple[int, int] | None:
    """A height and a width, from any of the ways in which transformers writes a size."""
    match size:
        case int(side) | {"shortest_edge": int(side)}:
            return side, side
        case [int(height), int(width)] | {"height": int(height), "width": int(width)}:
            return height, width
    return None


def _normalize(form: ImageForm, mean: Any, std: Any) -> ImageForm | None:
    """Adds a `mean` and `std` of values from 0 to 1. A grey image takes the colours' average."""

    def by_channel(given: Any) -> tuple[float, ...]:
        values = list(given) if isinstance(given, list | tuple) else [given]
        values = values if len(values) == form.channels else [sum(values) / len(values)]
        return tuple(255.0 * value for value in values)

    if form.channels not in (1, 3, 4):
        return None
    return replace(form, mean=by_channel(mean), std=by_channel(std))
