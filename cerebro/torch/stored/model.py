"""A trained model's files, and loading them into a model that the builder has made again.

The model's own file is its `state_dict`, as safetensors. Reading that unpickles nothing.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from cerebro.data.tensors.decoding import Array
from cerebro.errors import CerebroError, ConfigError
from cerebro.models.artifact import Member
from cerebro.models.card import CHECK_ROWS_FILE, ModelCard
from cerebro.models.check_rows import HALF_TOLERANCE, TOLERANCE, CheckRows, thin
from cerebro.models.frozen import THIN, Gap, join_thin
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
from cerebro.torch.state.placing import move_module
from cerebro.torch.state.untouched import has_lazy_weights
from cerebro.torch.state.weights import Weights
from cerebro.torch.stored.changes import apply_changes
from cerebro.torch.stored.pickling import TorchPickler
from cerebro.torch.tensors import HALF, device, to_array
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.export.interface import gist
from cerebro.training.frozen.weights import FrozenWeights
from cerebro.training.serving.base import CHANGED_OUTSIDE, LoadedMember
from cerebro.training.spec import build_again
from cerebro.usercode.shipping import unpack

MODEL_FILE = "model.safetensors"

_LEAST_SCALES = 2 << 10  # bytes that are worth a file of their own
_PREDICTING = ("model", "collate_fn", "precision", "batch_size")


def save(
    estimator: Estimator,
    signature: Signature,
    rows: list[Array],
    weights: Weights,
    frozen: FrozenWeights,
    scratch: Path,
) -> tuple[ModelCard, dict[str, bytes]]:
    """Makes a trained model's files. `rows` are a few of the training rows, to check a load by.

    The checkpoint has the weights too, so the model does without any file that cannot be made.
    """
    files, unsaved = dict[str, bytes](), None
    if signature.items:
        signature, rows = store_inputs(estimator, signature, rows)
    try:
        files |= _dump_tensors(estimator.model.state_dict(), weights, frozen)
    except CerebroError:
        raise
    except Exception as error:  # a user's module may raise anything
        unsaved = f"Its state_dict could not be saved: {gist(error)}."
    features = rows[: len(signature.input_wires)]
    if estimator.collate_fn and not signature.outputs:
        with suppress(Exception):  # it may need its labels, or a step_fn's way of calling it
            inputs = Batches(signature, estimator.collate_fn).inputs(features)
            signature = with_outputs(signature, estimator, evaluate(estimator, inputs))
    for chosen in (features, rows):  # a decoder's inputs come from the labels
        with suppress(Exception):
            first = [*map(thin, TorchForward(estimator, signature).run(chosen, 0))]
            again = TorchForward(estimator, signature).run(chosen, 1)
            steady = CheckRows(chosen, first).agree(again)
            files[CHECK_ROWS_FILE] = CheckRows(chosen, first if steady else []).dumps()
            break
    if "transformers.modeling_utils" in sys.modules:
        from cerebro.torch.hugging_face.pretrained.saving import dump_folder

        files |= dump_folder(estimator, signature, frozen, scratch)
    return ModelCard(signature, estimator.batch_size, unsaved=unsaved, framework="torch"), files


def _dump_tensors(
    values: dict[str, Any], weights: Weights, frozen: FrozenWeights
) -> dict[str, bytes]:
    """Makes the model's file, by its name. It is thin if weights are shared, and reads none."""
    tensors = {name: each for name, each in values.items() if isinstance(each, torch.Tensor)}
    digests, own = _find_shared(tensors, weights, frozen), {}
    for name, tensor in tensors.items():
        tensor = tensor.new_empty(0) if name in digests else tensor.detach()
        own[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    content = bytes(safetensors.torch.save(own))
    if not digests:
        return {MODEL_FILE: content}
    start = 8 + int.from_bytes(content[:8], "little")
    header, body = json.loads(content[8:start]), memoryview(content)[start:]
    parts: list[memoryview | Gap] = []
    end = 0
    for name in sorted(header, key=lambda name: -tensors[name].itemsize):  # which aligns them all
        tensor, entry = tensors[name], header[name]
        if name in digests:
            parts.append(Gap(digests[name], tensor.nbytes))
        else:
            parts.append(body[slice(*entry["data_offsets"])])
        entry |= {"shape": tensor.shape, "data_offsets": (end, end + tensor.nbytes)}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return {MODEL_FILE + THIN: join_thin([len(text).to_bytes(8, "little"), text, *parts])}


def _find_shared(
    tensors: dict[str, Any], weights: Weights, frozen: FrozenWeights
) -> dict[str, str]:
    """Finds the digests of those tensors that the store has once for all trials, by their names.

    The scales of a quantized base are no weights of its modules, and are stored here.
    """

    def locate(tensor: Any) -> tuple[Any, ...]:
        place = internals.storage_id(tensor), tensor.storage_offset(), tensor.stride()
        return *place, tensor.shape, tensor.dtype

    frozen.settle()
    digests = frozen.digests
    if not digests:
        return {}
    known = {locate(each): digests.get(n) for n, each in enumerate(weights.tensors())}
    is_quantized, found = any(map(internals.is_quantized, weights.parameters)), {}
    for name, tensor in tensors.items():
        if locate(tensor) in known:
            found[name] = known[locate(tensor)]
        elif is_quantized and tensor.nbytes >= _LEAST_SCALES:
            found[name] = frozen.store(to_array(tensor))
    return {name: digest for name, digest in found.items() if digest and tensors[name].nbytes}


def state_dict(content: bytes) -> dict[str, Any]:
    return dict(safetensors.torch.load(content))


class LoadedTorch(LoadedMember):
    """A member's Estimator, with its trained model in eval mode."""

    def __init__(self, member: Member) -> None:
        self.estimator, self.signature = rebuild(member), member.card.signature
        self.native = self.estimator.model
        self.check = check = member.read_check_rows().decode_text(self.signature)
        if check.outputs:
            outputs = TorchForward(self.estimator, self.signature).run(check.inputs, 0)
            if not (check.agree(outputs) or check.agree(outputs, self.find_tolerance())):
                raise ConfigError(
                    f"Trial {member.trial}'s model, as this builder makes it, does not give the "
                    "outputs that it gave after training. Pass the builder that the search had. "
                    + CHANGED_OUTSIDE
                )

    def make_forward(self) -> Forward:
        return TorchForward(self.estimator, self.signature)

    def make_evaluator(self) -> Evaluator:
        own: Evaluator | None = self.estimator._make_evaluator(self.signature)
        return own or TorchEvaluator(self.estimator, self.signature, Metrics(self.estimator))

    def find_tolerance(self) -> float:
        """Goes by the types that the model computes in."""
        with _Types() as seen:
            if self.check.inputs:
                TorchForward(self.estimator, self.signature).run(self.check.inputs, 0)
        return HALF_TOLERANCE if seen.types.intersection(HALF.values()) else TOLERANCE


def rebuild(member: Member, with_rows: bool = True) -> Estimator:
    """Makes the trained Estimator, unchecked. A standalone one has only the fields that predict.

    `with_rows` is as for `apply_changes`.
    """
    if member.pickled:
        fields: Any = SimpleNamespace(**unpack(member.pickled))
        internals.register_outputs(move_module(fields.model, device()))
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
