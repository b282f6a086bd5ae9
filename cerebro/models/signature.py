"""How a table's columns become a model's batches, and its outputs become columns."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from cerebro.data.tensors.wiring import PATH, Wire
from cerebro.layout import Column, Encoding, Selection, column_names

Task = Literal["binary", "categorical", "sparse", "elementwise", "other"]


@dataclass(frozen=True)
class Output:
    """One of the model's outputs, in the order in which the framework flattens them."""

    name: str
    shape: tuple[int | None, ...]
    labels: tuple[str, ...]
    task: Task
    from_logits: bool
    ignores: bool  # the loss has an ignore_class, which may lie outside the classes
    classes: tuple[Any, ...] | None = None  # the labels that its units stand for, if not 0, 1, ...
    padded_axes: int | None = None  # how many of a row's first axes its `masked` labels span
    steps_of: str | None = None  # the ragged feature column for whose items it has a step each
    steps_last: bool | None = None  # the model gives its steps as the last axis, unlike `shape`
    own_padding: float | None = None  # a `collate_fn`'s, which the user's loss or step expects

    @property
    def classifies(self) -> bool:
        return self.task in ("binary", "categorical", "sparse")


@dataclass(frozen=True)
class ItemForm:
    """Which parts of a batch of a data set's items are a model's inputs, and which its labels.

    Attributes:
        features: Of a dict, the keys that are inputs. With None, all but the labels are keywords.
        labels: Of a dict, the keys that are labels.
        keywords: Of a tuple with several inputs, the model's parameters that get them.
        label_name: The column of the signature that describes the labels, if they are a tensor.
        narrows: Whether float64, as from Python's floats, becomes float32 as a table's does.
    """

    features: Selection | None = None
    labels: Selection = ()
    keywords: tuple[str, ...] = ()
    label_name: str | None = None
    narrows: bool = False


@dataclass(frozen=True)
class Signature:
    """A model's wires and outputs.

    `inputs` and `labels` nest as the model's own do; each leaf is an index into `wires`.
    """

    wires: tuple[Wire, ...]
    inputs: Any
    labels: Any
    outputs: tuple[Output, ...]
    columns: dict[str, Column]
    transformed: bool  # by a transformation_fn, before the model sees the rows
    weights: int | None = None  # the wire of sample weights
    items: ItemForm | None = None  # if it is fed a data set's items, whose labels have no wire

    def nest(self, tensors: Any) -> Any:
        """A batch as the framework's step takes it, from one tensor for each wire."""
        inputs = fill(self.inputs, tensors)
        if self.weights is not None:
            return inputs, fill(self.labels, tensors), tensors[self.weights]
        return inputs if self.labels is None else (inputs, fill(self.labels, tensors))

    @property
    def input_wires(self) -> tuple[Wire, ...]:
        return self.wires[: _leaves(self.inputs)]

    @property
    def input_columns(self) -> list[str]:
        return column_names(*(wire.columns for wire in self.input_wires))

    @property
    def features(self) -> list[Column]:
        """The input columns, as a table has them."""
        return [self.columns[name].raw for name in self.input_columns]

    @property
    def encodings(self) -> dict[str, Encoding]:
        return {name: each.encoding for name, each in self.columns.items() if each.encoding}

    @property
    def pairs(self) -> tuple[tuple[str, str], ...]:
        """Each ragged label, with the feature for whose every item it must have one."""
        return tuple((each.labels[0], each.steps_of) for each in self.outputs if each.steps_of)

    @property
    def is_by_column(self) -> bool:
        """Whether features and labels come in dicts, each feature apart, as for a collate_fn."""
        in_dicts = isinstance(self.labels, dict) and isinstance(self.inputs, dict)
        return in_dicts and [*self.inputs] == self.input_columns

    @property
    def image_columns(self) -> list[str]:
        """The features that are decoded as images."""
        return column_names(*(wire.columns for wire in self.input_wires if wire.image))

    @property
    def naming_columns(self) -> tuple[str, ...]:
        """The columns that name a damaged image, if a table has them."""
        return (PATH,) if self.image_columns else ()

    def columns_read(self, present: Collection[str]) -> list[str]:
        """Lists the columns that predicting takes from a table that has those `present`."""
        naming = tuple(name for name in self.naming_columns if name in present)
        return column_names(tuple(self.input_columns), naming)


def fill(structure: Any, leaves: Any) -> Any:
    """Replaces each index in `structure` by that one of the `leaves`.

    Lists become tuples, which `tf.data` keeps apart and would otherwise stack.
    """
    if isinstance(structure, dict):
        return {key: fill(value, leaves) for key, value in structure.items()}
    if isinstance(structure, list | tuple):
        return tuple(fill(value, leaves) for value in structure)
    return None if structure is None else leaves[structure]


def _leaves(structure: Any) -> int:
    if isinstance(structure, dict):
        structure = list(structure.values())
    return sum(map(_leaves, structure)) if isinstance(structure, list | tuple) else 1
