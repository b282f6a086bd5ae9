"""Ids, images and dates, on their way into a PyTorch model."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import timm
import torch
import transformers
from PIL import Image, ImageOps
from torch import nn

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.data.tensors.view import View
from cerebro.errors import ConfigError, DataError
from cerebro.torch.binding import bind
from cerebro.tune import load_result
from tests.models import search
from tests.samples import encoded, pictures
from tests.tables import layout_of, put_both
from tests.torch.plain import make_estimator

RAMP = np.stack([*np.mgrid[:120, :200], np.full((120, 200), 90)], axis=-1).astype("uint8")


def bound(store, estimator, layout):
    loader = DataLoader(store, layout, ReadOptions())
    return bind(estimator, layout, lambda view, rows: loader.sample(view, 0, rows))


def converted(store, model, table, features, **options):
    put_both(store, table)
    options = {"loss": nn.CrossEntropyLoss(), **options}
    signature = bound(store, make_estimator(model, {}, **options), layout_of(store, features))
    return View(signature.wires, signature.columns).convert(pa.table(table), [])[0][0]


def pixels_for(store, model):
    table = {"image": [encoded(Image.fromarray(RAMP))] * 2, "label": [0, 1]}
    return converted(store, model, table, ("image",))[0]


class Mixed(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.table, self.place = nn.Embedding(7, 2), place

    def forward(self, x):
        return self.table(x[:, self.place].long() % 7)


def test_large_ids_beside_floats_are_refused_and_other_large_numbers_warned_of(store):
    table, names = {"x": [0.5, 1], "id": [0, 20_000_001], "label": [0, 1]}, ("x", "id")
    with pytest.warns(UserWarning, match="rounds whole numbers beyond 16,777,216"):
        converted(store, Mixed(0), table, names)
    with pytest.warns(UserWarning, match="rounds"), pytest.raises(DataError, match="holds ids"):
        converted(store, Mixed(1), table, names)


def test_large_ids_that_gaps_have_made_floats_arrive_whole(store):
    put_both(store, {"id": [20_000_001.0, None, 3.0], "label": [0, 1, 0]})
    layout = layout_of(store, ("id",), missing="drop")
    signature = bound(store, make_estimator(Mixed(0), {}, loss=nn.CrossEntropyLoss()), layout)
    assert signature.wires[0].dtype == "int64"


def test_a_timm_backbone_gets_what_its_own_transform_gives(store):
    backbone = timm.create_model("test_resnet", num_classes=0)
    own = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
    found = pixels_for(store, nn.Sequential(backbone, nn.Linear(backbone.num_features, 2)))
    np.testing.assert_array_equal(found, own(Image.fromarray(RAMP)))


def test_a_timm_model_of_another_size_and_depth_gets_those(store):
    model = timm.create_model("test_vit", num_classes=2, img_size=32, in_chans=1)
    assert pixels_for(store, model).shape == (1, 32, 32)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        (
            "ConvNext",
            {"size": {"shortest_edge": 32}, "crop_pct": 0.8, "image_mean": [0.1, 0.2, 0.3]},
        ),
        ("CLIP", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
        *((kind, {}) for kind in ("MobileViT", "EfficientNet", "DeiT", "Levit", "PoolFormer")),
    ],
)
def test_a_transformers_model_gets_what_its_image_processor_gives(store, tmp_path, kind, settings):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    model = transformers.ResNetForImageClassification.from_pretrained(tmp_path)
    with pytest.raises(DataError, match=r"image processor of .* cannot be found"):
        pixels_for(store, model)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    expected = processor(Image.fromarray(RAMP), return_tensors="pt")["pixel_values"][0]
    np.testing.assert_array_equal(pixels_for(store, model), expected)


def test_a_processor_that_keeps_each_images_shape_needs_a_collate_fn(store, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.GLPNImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(DataError, match="does not give each image one size"):
        pixels_for(store, transformers.ResNetForImageClassification.from_pretrained(tmp_path))


def test_a_stored_model_keeps_its_librarys_transform(backend, store):
    def build(params):
        model = timm.create_model("test_vit", num_classes=2, img_size=32)
        return make_estimator(model, params, loss=nn.CrossEntropyLoss(), batch_size=4)

    table = pictures()
    search(backend, store, build, epochs=1, data=table, feature_columns="image", name="s")
    result = load_result(store, "s", build)
    settings = timm.data.resolve_model_data_config(result.torch()) | {"input_size": (3, 32, 32)}
    row = timm.data.create_transform(**settings)(Image.open(io.BytesIO(table["image"][0])))
    expected = result.torch()(row[None])[0].detach()
    np.testing.assert_allclose(result.transform(table)["label__output"][0], expected, atol=1e-5)


def test_images_train_and_predict_with_no_function(backend, store, tmp_path):
    def build(params):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=1, **sizes)
        model = transformers.ViTForImageClassification(config)
        return make_estimator(model, params, loss=nn.CrossEntropyLoss(), batch_size=4)

    table = pictures()
    result = search(backend, store, build, epochs=4, data=table, feature_columns="image")
    assert result.transform(table)["label__class"].tolist() == table["label"].tolist()
    with pytest.raises(ConfigError, match='Pillow decodes the images in "image"'):
        result.export(tmp_path / "model.pt2")


def test_any_other_model_is_shown_a_collate_fn_that_works(store):
    with pytest.raises(DataError, match="not from timm or transformers") as refusal:
        pixels_for(store, nn.Conv2d(3, 2, 1))
    names = {"io": io, "np": np, "torch": torch, "Image": Image, "ImageOps": ImageOps}
    exec(str(refusal.value).partition("\n")[2], names)
    inputs, _ = names["collate"](pictures(2).to_dict("list"))
    assert (inputs.shape, inputs[0, :, 0, 0].tolist()) == ((2, 3, 224, 224), [1, 0, 0])


def test_dates_are_days_in_a_search_and_in_its_export(backend, store, tmp_path):
    def build(params):
        return make_estimator(nn.Linear(1, 1), {"lr": 0}, loss=nn.MSELoss(), metrics=None)

    table = pd.DataFrame({"features": pd.date_range("2024-01-01", periods=20, freq="12h")})
    result = search(backend, store, build, epochs=1, data=table.assign(label=0.5))
    days = 19_723 + torch.arange(20.0) / 2
    expected = result.torch()(days[:, None]).detach()[:, 0]
    np.testing.assert_allclose(result.transform(table)["label__output"], expected, rtol=1e-6)
    result.export(tmp_path / "model.pt2")
    served = torch.export.load(tmp_path / "model.pt2").module()(features=days.double())
    np.testing.assert_allclose(served["label__output"].detach(), expected, rtol=1e-6)


def test_an_autoencoder_with_no_labels_is_told_to_name_its_features(backend, store):
    def build(params):
        options = {"loss": nn.MSELoss(), "metrics": None, "label_columns": []}
        return make_estimator(nn.Linear(1, 1), params, **options)

    with pytest.raises(ConfigError, match=r"autoencoder.* label_columns=\['features'\]"):
        search(backend, store, build, data=pd.DataFrame({"features": np.arange(20.0)}))
