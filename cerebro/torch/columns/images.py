"""How a PyTorch model takes an image. A module states no input, but timm's and transformers' do."""

import json
from functools import cache
from typing import Any

import numpy as np

from cerebro.data.tensors.images import MODES, PROCESSORS, ImageForm, Process
from cerebro.errors import DataError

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
    """Reads timm's settings, and the first layers, since `img_size` changes only those."""
    if "input_size" not in (getattr(module, "pretrained_cfg", None) or ()):
        return None
    import timm.data

    settings = timm.data.resolve_model_data_config(module)
    channels, *size = settings["input_size"]
    height, width = getattr(getattr(module, "patch_embed", None), "img_size", None) or size
    channels = next(
        (m.in_channels for m in module.modules() if hasattr(m, "in_channels")), channels
    )
    settings["input_size"] = channels, height, width
    for name in ("mean", "std"):
        if len(settings[name]) != channels:  # a grey image takes the colours' average
            settings[name] = [float(np.mean(settings[name]))] * channels
    form = ImageForm(height, width, channels, True, library="timm", settings=json.dumps(settings))
    return form if channels in MODES else None


@cache
def _load_timms(form: ImageForm) -> Process:
    import timm.data

    settings = json.loads(form.settings or "")
    if form.is_fraction:
        settings |= {"mean": [0], "std": [1]}
    transform = timm.data.create_transform(**settings)
    return lambda image: transform(image).numpy()


def _read_transformers(module: Any) -> ImageForm | None:
    """A pretrained model goes by its image processor, and another by its own size."""
    config = getattr(module, "config", None)
    if getattr(module, "main_input_name", None) != "pixel_values" or config is None:
        return None
    channels, size = getattr(config, "num_channels", 3), getattr(config, "image_size", None)
    if channels not in MODES:
        return None
    if config.name_or_path:
        from cerebro.torch.hugging_face.pretrained.processors import read_image_processor

        return read_image_processor(config.name_or_path, channels)
    if size is None:
        return None
    height, width = (size, size) if isinstance(size, int) else size
    return ImageForm(height, width, channels, True, mean=(127.5,), std=(127.5,))


def _load_transformers(form: ImageForm) -> Process:
    from cerebro.torch.hugging_face.pretrained.processors import load_image_processor

    return load_image_processor(form)


PROCESSORS.update(timm=_load_timms, transformers=_load_transformers)
