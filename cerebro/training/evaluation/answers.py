"""What a `Scorer`'s `predict` gives for rows, beside those rows' labels."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from cerebro.data.loading.indexed import read_items
from cerebro.data.loading.loader import Rows
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.layout import Selection, column_names
from cerebro.models.logits import LEAST_WORDS
from cerebro.models.signature import Signature
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.evaluation.predicted import Predicted
from cerebro.usercode.scorer import Scorer

Columns = dict[str, list[Any]]
"""Some rows, as a table has them."""

_USUAL_LABELS = ("label", "completion", "labels")


class Answers(NamedTuple):
    """The label columns of some rows, and a value for each row. All are plain Python."""

    labels: Columns
    values: list[Any]


def join_answers(parts: Iterable[tuple[Columns, list[Any]]]) -> Answers:
    whole = Answers({}, [])
    for labels, values in parts:
        whole.values.extend(values)
        for name, column in labels.items():
            whole.labels.setdefault(name, []).extend(column)
    return whole


def stack_answers(by_partition: Mapping[int, tuple[Columns, list[Any]]]) -> Predicted:
    """Makes arrays of the answers: the values as `outputs`, and the `labels` in a dict."""
    labels, values = join_answers(by_partition[number] for number in sorted(by_partition))
    arrays = {name: _make_array(column) for name, column in labels.items()}
    return Predicted(len(values), arrays, _make_array(values))


def score_answers(scorer: Scorer, stacked: Predicted) -> float:
    """Calls the Scorer's function. Only several label columns come in a dict."""
    if len(stacked.labels) > 1:
        return scorer(stacked.labels, stacked.outputs)
    return scorer(next(iter(stacked.labels.values()), _NoLabels()), stacked.outputs)


def name_labels(signature: Signature, of_search: Selection) -> list[str]:
    """Names the search's label columns, unless the trial has others."""
    wires = signature.wires[len(signature.input_wires) : signature.weights]
    own = column_names(*(wire.columns for wire in wires))
    if signature.items:
        own = column_names(signature.items.labels)
    declared = column_names(of_search)
    return own if own and not (declared and set(declared) <= set(own)) else declared


def answer(
    scorer: Scorer,
    evaluator: Evaluator,
    parts: Iterable[Rows],
    size: int,
    labels: list[str],
    most_batches: int | None = None,
) -> Answers:
    """Calls the Scorer's `predict` on batches of `size` rows."""
    assert scorer.predict
    answers = []
    with evaluator.lend_model() as model:
        for rows in islice(_cut_into_batches(parts, size), most_batches):
            count = len(next(iter(rows.values())))
            names = [name for name in labels if name in rows]
            names = names or [name for name in _USUAL_LABELS if name in rows][:1]
            own = {name: _make_plain(rows[name]) for name in names}
            answers.append((own, _split_by_row(scorer.predict(model, rows), count)))
    return join_answers(answers)


class _NoLabels:
    """Stands for `y_true` where the rows have none, since None would compare without an error."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "The Scorer's function uses y_true, but the rows have no label. Name the column that "
            "has the right answers in the search's label_columns."
        )

    __array__ = __iter__ = __len__ = __getitem__ = __getattr__ = __eq__ = __hash__ = _refuse


def _cut_into_batches(parts: Iterable[Rows], size: int) -> Iterator[Columns]:
    for part in parts:
        if isinstance(part, pa.Table):
            for start in range(0, len(part), size):
                yield part.slice(start, min(size, len(part) - start)).to_pydict()
        else:
            for start in range(0, len(part[0]), size):
                items = read_items([array[start : start + size] for array in part])
                rows = [_name_parts(item) for item in items]
                names = dict.fromkeys(name for row in rows for name in row)
                yield {name: [row.get(name) for row in rows] for name in names}


def _name_parts(item: Any) -> Mapping[str, Any]:
    """Makes a dict of a data set's item. The last part of a tuple is its label."""
    if isinstance(item, Mapping):
        return item
    if not isinstance(item, tuple | list) or len(item) < 2:
        return {"features": item}
    return {"features": item[0] if len(item) == 2 else item[:-1], "label": item[-1]}


def _split_by_row(returned: Any, rows: int) -> list[Any]:
    returned = list(returned) if isinstance(returned, Iterator) else returned
    first = returned[0] if isinstance(returned, list | tuple) and returned else None
    shape = getattr(returned, "shape", None) or (rows, *getattr(first, "shape", ()))
    if len(shape) == 3 and shape[2] >= LEAST_WORDS:
        raise ConfigError(
            f"The Scorer's predict returned a whole vocabulary's logits, of shape {tuple(shape)}, "
            "which cannot be held for all rows. Return what the score needs, such as their argmax."
        )
    values = _make_plain(returned)
    if not isinstance(values, list | tuple) or len(values) != rows:
        found = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:60]
        raise ConfigError(
            f"The Scorer's predict got {rows} rows, and must return a list or an array with one "
            f"value for each; it returned {found}."
        )
    return list(values)


def _make_plain(value: Any) -> Any:
    """Copies a value, with the arrays and tensors of any library as lists and numbers."""
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(_make_plain, value))
    if isinstance(value, Mapping):
        return {key: _make_plain(each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def _make_array(values: list[Any]) -> Array:
    """Makes an array of numbers if the values are those, of one shape; else one of objects."""
    if not isinstance(values[0], str | bytes):
        with suppress(ValueError):
            array = np.array(values)
            if array.dtype.kind in "biuf":
                return array
    return np.fromiter(values, object, len(values))
