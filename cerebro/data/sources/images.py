"""A folder of images as a table of their bytes."""

import io
import warnings
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from cerebro.checks import counted, listed
from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.data.prepare.partitions import in_threads, is_stray
from cerebro.data.sources.formats import Images
from cerebro.data.sources.source import warn_of_broken_links
from cerebro.errors import DataError
from cerebro.storage.open_store import OpenStore

SCHEMA = pa.schema({"image": pa.binary(), "label": pa.string(), "path": pa.string()})

_ENDINGS = ".avif .bmp .gif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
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
    labels = [name for name in store.folders(path) if not _is_hidden(name)]
    if labels and _SPLITS.issuperset(map(str.lower, labels)):
        raise DataError(
            f"The folders in {path} are {listed(labels)}, which are splits and not classes. Pass "
            "Images of each, as in fit(Images(train_folder), validation_data=Images(val_folder))."
        )
    warn_of_broken_links(store, path, lambda link: not _is_hidden(link))
    others: list[str] = []
    found = 0
    for label in [*labels, None]:
        folder = path if label is None else f"{path}/{label}"
        sizes = _files(store, folder, recursive=label is not None)
        taken = {f: size for f, size in sizes.items() if is_image(f) and (label or not found)}
        others += [f"{folder}/{file}" for file in sizes if file not in taken]
        found += len(taken)
        for files in _runs(taken):
            paths = [f"{folder}/{file}" for file in files]
            contents = in_threads(partial(_read, store), paths)
            yield pa.table([contents, [label] * len(paths), paths], schema=SCHEMA)
    if not found:
        raise DataError(f"{path} holds no images. Their names must end in one of {_ENDINGS}.")
    if others:
        warnings.warn(
            f"Images leaves out {counted(len(others), 'file')}, as no image or as one in no "
            f"class's folder: {listed(others, 3)}.",
            stacklevel=1,
        )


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
        Image.open(io.BytesIO(content)).close()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(
            f"{path} cannot be read as an image ({cause if content else 'it is empty'}). Mend it, "
            "or move it out of the folder."
        ) from error
    return content
