"""A folder that a data set's `save_to_disk` wrote, as Arrow tables."""

import json
from collections.abc import Iterator

import pyarrow as pa

from cerebro.checks import listed
from cerebro.data.sources.files import is_folder
from cerebro.data.sources.hugging_face.datasets import convert_features, list_shown_columns
from cerebro.errors import DataError
from cerebro.storage.files import Cursor
from cerebro.storage.open_store import OpenStore, PathLike

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


def is_saved_dataset(store: OpenStore, given: PathLike) -> bool:
    store, path = store.reach(given)
    if not is_folder(store, path):
        return False
    has_one = store.exists(f"{path}/{_STATE}") and store.exists(f"{path}/{_INFO}")
    return has_one or store.exists(f"{path}/{_SPLITS}")


def saved_tables(store: OpenStore, given: PathLike) -> Iterator[pa.Table]:
    """The rows that `load_from_disk` would give. A folder of several splits is refused."""
    store, path = store.reach(given)
    if store.exists(f"{path}/{_SPLITS}"):
        splits = store.folders(path)
        raise DataError(
            f"{path} is a saved DatasetDict, with the splits {listed(splits)}. Pass the folder of "
            f"one, such as {path}/train, and that of another as validation_data."
        )
    try:
        state, info = (json.loads(store.read(f"{path}/{name}")) for name in (_STATE, _INFO))
        form = state["_format_columns"], state["_output_all_columns"]
        if not state["_data_files"]:
            raise DataError(f"{path} is a saved Dataset with no rows, so the table is empty.")
        for each in state["_data_files"]:
            file = store.open(f"{path}/{each['filename']}")
            reader = pa.ipc.open_stream(Cursor(file.read, file.size))
            names = list_shown_columns(reader.schema.names, *form)
            for batch in reader:
                table = pa.Table.from_batches([batch]).select(names)
                yield convert_features(table, info["features"])
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise DataError(
            f"{path} cannot be read as what save_to_disk writes ({error}). Save it again."
        ) from error
