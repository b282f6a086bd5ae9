"""A folder of images as a table of their bytes."""

import io
import re
import warnings
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from cerebro.checks import counted, listed
from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.data.prepare.partitions import in_threads, is_stray, require_complete
from cerebro.data.sources.formats import Images
from cerebro.data.tensors.images import require_one_frame
from cerebro.errors import DataError
from cerebro.storage.open_store import OpenStore

SCHEMA = pa.schema({"image": pa.binary(), "label": pa.string(), "path": pa.string()})

_ENDINGS = ".avif .bmp .gif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
_NOTES = ".aae .csv .html .json .jsonl .log .md .py .tsv .txt .xml .xmp .yaml .yml"
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
_MOST_FILES_AT_ONCE = 1024


def is_image(file: str) -> bool:
    return file.lower().endswith(tuple(_ENDINGS.split()))


def image_tables(store: OpenStore, images: Images) -> Iterator[pa.Table]:
    """The folder's rows, in the order of their paths."""
    store, path = store.reach(images.path)
    entry = store.entry(path)
    if entry is None or entry.is_file:
        raise DataError(f"There is no folder at {path}. Images takes a folder of classes' folders.")
    everything = [file for file in store.files(path) if not _is_hidden(file)]
    require_complete(store, path, everything, lambda link: not _is_hidden(link))
    _refuse_splits(path, everything)
    labels = [name for name in store.folders(path) if not _is_hidden(name)]
    others: list[str] = []
    found = 0
    for label in [*labels, None]:
        folder = path if label is None else f"{path}/{label}"
        sizes = _files(store, folder, recursive=label is not None)
        taken = {file: size for file, size in sizes.items() if not _is_note(file)}
        others += [f"{folder}/{file}" for file in sizes if file not in taken]
        found += len(taken)
        for files in _runs(taken):
            paths = [f"{folder}/{file}" for file in files]
            contents = in_threads(partial(_read, store), paths)
            yield pa.table([contents, [label] * len(paths), paths], schema=SCHEMA)
    if not found:
        raise DataError(f"{path} holds no images.")
    if others:
        warnings.warn(
            f"Images leaves out {counted(len(others), 'file')} of text or notes: "
            f"{listed(others, 3)}.",
            stacklevel=1,
        )


def _refuse_splits(path: str, files: list[str]) -> None:
    """One class may be named "train". Two such folders are splits, and so is one with classes."""
    images = [file.split("/") for file in files if "/" in file and not _is_note(file)]
    named = {top for top, *_ in images if top.lower() in _SPLITS}
    nested = {top for top, *rest in images if rest[1:] and _SPLITS & set(_list_words(top))}
    if nested or len(named) > 1 or named == {top for top, *_ in images} != set():
        raise DataError(
            f"{path} has the folders {listed(sorted(named | nested))}, which are splits and not "
            "classes. Pass Images of each, as in fit(Images(train_folder), "
            "validation_data=Images(val_folder))."
        )


def _list_words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _is_note(file: str) -> bool:
    """Whether a file is named as the text that lies beside images. Any other must be an image."""
    name = file.rpartition("/")[2].lower()
    return name.endswith(tuple(_NOTES.split())) or name in ("readme", "license", "licence")


def _files(store: OpenStore, folder: str, recursive: bool) -> dict[str, int]:
    """The size of each file that a person put there."""
    entries = store.entries(folder, recursive)
    return {e.name: e.size for e in entries if e.is_file and not _is_hidden(e.name)}


def _is_hidden(name: str) -> bool:
    """Whether a file is no user's image. A name may start with "_", as cameras' files do."""
    parts = name.split("/")
    return is_stray(name) or any(part.startswith(".") or part == "__MACOSX" for part in parts)


def _runs(sizes: dict[str, int]) -> Iterator[list[str]]:
    """The files, in runs that are small enough to read at once."""
    run, total = list[str](), 0
    for file, size in sizes.items():
        run.append(file)
        total += size
        if total >= BLOCK_BYTES or len(run) == _MOST_FILES_AT_ONCE:
            yield run
            run, total = [], 0
    if run:
        yield run


def _read(store: OpenStore, path: str) -> bytes:
    """A file's bytes, once its header has shown it to be an image."""
    from PIL import Image, UnidentifiedImageError

    content = store.read(path)
    try:
        with Image.open(io.BytesIO(content)) as image:
            require_one_frame(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(
            f"{path} cannot be read as an image ({cause if content else 'it is empty'}). Mend or "
            "convert it, or move it out of the folder."
        ) from error
    return content
