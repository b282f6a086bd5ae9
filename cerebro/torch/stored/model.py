"""A trained model's files, and loading them into a model that the builder has made again.

The model's own file is its `state_dict`, as safetensors. Reading that unpickles nothing.
"""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any, cast

import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.models.artifact import Member
from cerebro.models.card import CHECK_ROWS_FILE, ModelCard
from cerebro.models.check_rows import HALF_TOLERANCE, TOLERANCE, CheckRows
from cerebro.models.predictor import Forward
from cerebro.models.signature import Signature
from cerebro.storage.migrations.torch_checkpoints import apply_card_attributes
from cerebro.torch import internals
from cerebro.torch.batches import Batches
from cerebro.torch.binding import evaluate, with_outputs
from cerebro.torch.estimator import Estimator
from cerebro.torch.evaluator import TorchEvaluator
from cerebro.torch.items.signatures import store_inputs
from cerebro.torch.metrics import Metrics
from cerebro.torch.predicting import TorchForward
from cerebro.torch.state.untouched import has_lazy_weights
from cerebro.torch.state.weights import Weights
from cerebro.torch.stored.changes import apply_changes
from cerebro.torch.stored.pickling import TorchPickler
from cerebro.torch.tensors import HALF, device
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.export.interface import gist
from cerebro.training.serving.base import CHANGED_OUTSIDE, LoadedMember
from cerebro.training.spec import build_again
from cerebro.usercode.shipping import unpack

MODEL_FILE = "model.safetensors"

_PREDICTING = ("model", "collate_fn", "precision", "batch_size")


def save(
    estimator: Estimator, signature: Signature, rows: list[Array]
) -> tuple[ModelCard, dict[str, bytes]]:
    """Makes a trained model's files. `rows` are a few of the training rows, to check a load by.

    The checkpoint has the weights too, so the model does without any file that cannot be made.
    """
    files, unsaved = {}, None
    if signature.items:
        signature, rows = store_inputs(estimator, signature, rows)
    try:
        files[MODEL_FILE] = _dump_tensors(estimator.model.state_dict())
    except Exception as error:  # a user's module may raise anything
        unsaved = f"Its state_dict could not be saved: {gist(error)}."
    features = rows[: len(signature.input_wires)]
    if estimator.collate_fn and not signature.outputs:
        with suppress(Exception):  # it may need its labels, or a step_fn's way of calling it
            inputs = Batches(signature, estimator.collate_fn).inputs(features)
            signature = with_outputs(signature, estimator, evaluate(estimator, inputs))
    for chosen in (features, rows):  # a decoder's inputs come from the labels
        with suppress(Exception):
            first, again = (TorchForward(estimator, signature).run(chosen, seed) for seed in (0, 1))
            steady = CheckRows(chosen, first).agree(again)
            files[CHECK_ROWS_FILE] = CheckRows(chosen, first if steady else []).dumps()
            break
    return ModelCard(signature, estimator.batch_size, unsaved=unsaved, framework="torch"), files


def _dump_tensors(values: dict[str, Any]) -> bytes:
    tensors = {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in values.items()
        if isinstance(value, torch.Tensor)
    }
    return bytes(safetensors.torch.save(tensors))


def state_dict(content: bytes) -> dict[str, Any]:
    return dict(safetensors.torch.load(content))


class LoadedTorch(LoadedMember):
    """A member's Estimator, with its trained model in eval mode."""

    def __init__(self, member: Member) -> None:
        self.estimator, self._signature = rebuild(member), member.card.signature
        self.native = self.estimator.model
        self.check = check = member.read_check_rows().decode_text(self._signature)
        if check.outputs:
            outputs = TorchForward(self.estimator, self._signature).run(check.inputs, 0)
            if not (check.agree(outputs) or check.agree(outputs, self.find_tolerance())):
                raise ConfigError(
                    f"Trial {member.trial}'s model, as this builder makes it, does not give the "
                    "outputs that it gave after training. Pass the builder that the search had. "
                    + CHANGED_OUTSIDE
                )

    def make_forward(self) -> Forward:
        return TorchForward(self.estimator, self._signature)

    def make_evaluator(self) -> Evaluator:
        own: Evaluator | None = self.estimator._make_evaluator(self._signature)
        return own or TorchEvaluator(self.estimator, self._signature, Metrics(self.estimator))

    def find_tolerance(self) -> float:
        """Goes by the types that the model computes in."""
        with _Types() as seen:
            if self.check.inputs:
                TorchForward(self.estimator, self._signature).run(self.check.inputs, 0)
        return HALF_TOLERANCE if seen.types.intersection(HALF.values()) else TOLERANCE


def rebuild(member: Member, with_rows: bool = True) -> Estimator:
    """Makes the trained Estimator, unchecked. A standalone one has only the fields that predict.

    `with_rows` is as for `apply_changes`.
    """
    if member.pickled:
        fields: Any = SimpleNamespace(**unpack(member.pickled))
        internals.register_outputs(fields.model.to(device()))
        return cast(Estimator, fields)
    estimator: Estimator = build_again(member, "PyTorch stores a model's weights, and not its code")
    weights = Weights(estimator)
    rows = member.read_check_rows().decode_text(member.card.signature).inputs
    if rows and has_lazy_weights(estimator.model):
        TorchForward(estimator, member.card.signature).run(rows, 0)
    apply_card_attributes(weights.modules, member.card.attributes or ())
    if member.changes and member.rebuild:
        apply_changes(estimator, weights, member.changes, member.rebuild.trusts_store, with_rows)
    if member.damage and member.model_file:
        estimator.model.load_state_dict(state_dict(member.model_file))
    else:  # the checkpoint has non-persistent buffers too
        weights.assign(member.read_weights())
    estimator.model.eval()
    return estimator


def pack(member: Member, strict: bool) -> Member:
    """Pickles the module before it has met any row, of which it might keep something.

    For the same reason, the tensors that it set in training go along only where they must.
    """
    estimator = rebuild(member, with_rows=not strict)
    pickler = TorchPickler(member.card.signature, strict)
    pickled = pickler.pack({name: getattr(estimator, name) for name in _PREDICTING})
    libraries = tuple(pickler.reach.libraries)
    return Member(member.trial, member.card, pickled=pickled, libraries=libraries)


class _Types(TorchFunctionMode):  # type: ignore[misc]
    """Notes the type of each tensor that is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.types: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.types.add(result.dtype)
        return result
