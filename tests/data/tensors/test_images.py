"""Image files of every size, mode and format become the same pixels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from PIL import Image

from cerebro.data.tensors.images import ImageForm, find_image_form, pixels
from cerebro.data.tensors.view import View
from cerebro.data.tensors.wiring import Port, wire_input
from cerebro.errors import DataError
from cerebro.layout import Column
from tests.samples import encoded

COLUMNS = {"image": Column("image", "bytes", (), 0, 0, False)}
ORANGE, GREY = Image.new("RGB", (30, 20), (255, 102, 0)), Image.new("L", (3, 50), 102)


def decoded(file, form):
    return pixels(np.array([file], object), form, "float32", str)[0]


def view_for(shape, row_filter=None):
    wire = wire_input(
        ("image",), Port("in", shape, "float32", image=find_image_form(shape)), COLUMNS, True
    )
    return View((wire,), COLUMNS, row_filter)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        *[(encoded(ORANGE, kind), (255, 102, 0)) for kind in ("png", "jpeg", "bmp", "gif", "webp")],
        (encoded(ORANGE.resize((900, 700)), "jpeg"), (255, 102, 0)),
        (encoded(ORANGE.convert("CMYK"), "jpeg"), (255, 102, 0)),
        (encoded(ORANGE.convert("P"), transparency=b"\x80" * 256), (255, 178, 127)),
        (encoded(Image.new("RGBA", (5, 5), (255, 102, 0, 9))), (255, 250, 246)),
        (encoded(GREY), 102),
        (encoded(GREY.convert("LA")), 102),
        (encoded(Image.new("1", (5, 5), 1)), 255),
        (encoded(Image.fromarray(np.full((5, 5), 102 * 257, "uint16"))), 102),
        (encoded(Image.fromarray(np.full((5, 5), 102 * 257, ">u2")), "tiff"), 102),
        (encoded(Image.new("F", (5, 5), 0.4), "tiff"), 102),
    ],
    ids=lambda value: str(value)[:12],
)
@pytest.mark.filterwarnings("error")
def test_every_mode_and_format_gives_red_green_and_blue_from_0_to_255(file, colour):
    found = decoded(file, ImageForm(4, 6, 3))
    np.testing.assert_allclose(found, np.broadcast_to(colour, (4, 6, 3)), atol=3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_as_its_exif_says(orientation):
    upright, exif = np.arange(6, dtype="uint8").reshape(2, 3), Image.Exif()
    exif[0x0112] = orientation
    flips = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored = [*flips, *(each.T for each in flips)][orientation - 1]
    file = encoded(Image.fromarray(stored), exif=exif)
    assert decoded(file, ImageForm(2, 3, 1))[..., 0].tolist() == upright.tolist()


def test_a_form_may_crop_and_normalize_with_channels_first():
    framed = np.zeros((40, 80, 3), "uint8")
    framed[6:34, 26:54] = 200, 100, 50
    form = ImageForm(10, 10, 3, True, crop=0.5, mean=(100, 100, 100), std=(50, 50, 25))
    found = decoded(encoded(Image.fromarray(framed)), form)
    assert found.tolist() == np.broadcast_to([[[2]], [[0]], [[-2]]], (3, 10, 10)).tolist()


@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 1), (4, 6, 4), (3, 8, 6)])
def test_files_take_the_inputs_shape_even_from_hugging_faces_structs(shape):
    table = pa.table({"image": [{"bytes": encoded(ORANGE), "path": None}]})
    assert view_for(shape).convert(table, [])[0][0].shape == (1, *shape)


@pytest.mark.parametrize("shape", [(None, None, 3), (12,), (8, 8, 2)])
def test_an_input_that_is_no_image_is_refused(shape):
    with pytest.raises(DataError, match="state a height, a width and 1, 3 or 4 channels"):
        view_for(shape)


@pytest.mark.parametrize(
    ("file", "why"),
    [
        (b"", "format is unknown"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "format is unknown"),
        (encoded(Image.effect_noise((90, 90), 50), "jpeg")[:900], "truncated"),
        (encoded(Image.new("F", (5, 5), 7), "tiff"), "not within 0 to 1"),
    ],
    ids=["empty", "PostScript", "truncated", "no range"],
)
def test_a_file_that_cannot_be_read_is_named(file, why):
    table = pa.table({"image": [b"", encoded(GREY), file], "path": ["a", "b", "c/d.jpg"]})
    view = view_for((4, 4, 3), pc.field("path") != "a")
    with pytest.raises(DataError, match=rf'The file c/d\.jpg, in column "image", cannot .*{why}'):
        view.convert(table, ["path"])
    with pytest.raises(DataError, match=f'column "image", of {len(file):,} bytes that start'):
        view_for((4, 4, 3)).convert(table.select(["image"])[1:], [])


def test_a_scan_of_12_bits_keeps_its_levels_or_is_refused():
    scan = encoded(Image.fromarray((np.arange(256) * 16).reshape(16, 16).astype("uint16")))
    assert len(np.unique(decoded(scan, ImageForm(16, 16, 3)))) == 256
    with pytest.raises(DataError, match="12 of its 16 bits"):
        pixels(np.array([scan], object), ImageForm(16, 16, 1), "uint8", str)


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_ink_on_a_clear_ground_shows(ink, ground):
    values = np.full((2, 2, 4), ink, "uint8")
    values[..., 3] = np.eye(2) * 255
    found = decoded(encoded(Image.fromarray(values)), ImageForm(2, 2, 1))
    assert found.ravel().tolist() == [ink, ground, ground, ink]


@pytest.mark.parametrize("kind", ["tiff", "gif"])
def test_several_frames_are_refused(kind):
    stack = encoded(GREY, kind, save_all=True, append_images=[Image.new("L", GREY.size)])
    with pytest.raises(DataError, match="it has 2 frames"):
        decoded(stack, ImageForm(2, 2, 1))


def test_a_binary_mask_runs_from_0_to_1_however_it_is_stored():
    form = ImageForm(2, 2, 1, is_mask=True).as_fractions()
    ones = Image.fromarray(np.eye(2, dtype="uint8"))
    coloured = ones.convert("P")
    coloured.putpalette([0, 0, 0, 128, 0, 0])
    for mask in (ones, ones.convert("RGB"), coloured, ones.point(lambda value: 255 * value)):
        assert decoded(encoded(mask), form)[..., 0].tolist() == np.eye(2).tolist()
    with pytest.raises(DataError, match="as a binary mask"):
        decoded(encoded(ones.point(lambda value: 1 + value)), form)
