"""Reading a pretrained base once, for all the trials that a worker builds."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from huggingface_hub import get_session

from cerebro.torch.frozen.snapshots import Snapshot, fills_own_memory
from cerebro.torch.hugging_face.pretrained import internals
from cerebro.torch.internals import lazy_copy, make_like, storage_id

_OWNER = object()  # stands for the module that a tensor belongs to, and may refer to
_SOURCES = WeakKeyDictionary[Any, "_Base"]()  # what each living model was made from


class Bases:
    """What `from_pretrained` has read for one search, and what the hub has answered it.

    A later model gets the first one's tensors, converted or quantized already, by copy on write. A
    base is kept while a model that was made from it lives, and the latest until another is read.
    """

    def __init__(self) -> None:
        self._bases = WeakValueDictionary[str, _Base]()
        self._latest: _Base | None = None
        self._answers: dict[Any, Any] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if not internals.can_intercept_reading():
            yield
            return
        session = get_session()
        session.send = partial(self._send, session.send)
        try:
            with internals.intercept_reading(self._load):
                yield
        finally:
            del session.send

    def _send(self, send: Any, request: Any, **options: Any) -> Any:
        """Asks the hub once for a model's revision, and for which files that has."""
        path = request.url.path
        is_listing = (
            request.method == "GET" and path.startswith("/api/models/") and "/xet-" not in path
        )
        if options.get("stream") or not (is_listing or request.method == "HEAD"):
            return send(request, **options)
        key = request.method, str(request.url), request.headers.get("authorization")
        response = self._answers.get(key) or send(request, **options)
        if response.status_code < 400 or response.status_code == 404:
            self._answers[key] = response
        return response

    def _load(self, read: internals.Read, model: Any, key: str) -> Any:
        base = self._latest = self._bases.get(key)
        if base:
            base.fill(model)
        else:
            empty, report = _name_tensors(model), read()
            new = {name: t for name, t in _name_tensors(model).items() if t is not empty.get(name)}
            base = self._latest = self._bases[key] = _Base(model, new, report)
        _SOURCES[model] = base
        return copy.deepcopy(base.report)


def has_changed(model: Any, name: str, tensor: Any) -> bool:
    """Whether a model's tensor is known to differ from what was read under that name."""
    base = _SOURCES.get(model)
    return base is not None and base.differs_from(name, tensor)


class _Base:
    """The tensors that have just been read into a model, apart from that model."""

    def __init__(self, model: Any, tensors: dict[str, Any], report: Any) -> None:
        self.report = report
        self._tensors: dict[str, tuple[Snapshot, Any]] = {}
        for name, tensor in tensors.items():
            if not fills_own_memory(tensor):  # a write to a mapped file's memory would not show
                tensor.data = tensor.detach().clone()
            owner = model.get_submodule(name.rpartition(".")[0])
            self._tensors[name] = Snapshot.take(tensor), _copy_tensor(tensor, owner, _OWNER)
        notes = {name: internals.read_notes(module) for name, module in model.named_modules()}
        self._notes = copy.deepcopy({name: each for name, each in notes.items() if each})

    def differs_from(self, name: str, tensor: Any) -> bool:
        """Whether it has other values under that name. A cast or a move does not count."""
        snapshot, _ = self._tensors.get(name, (None, None))
        if snapshot is None or snapshot.shares_memory_with(tensor):
            return False
        return not torch.equal(snapshot.copy.to(tensor), tensor)

    def fill(self, model: Any) -> None:
        """Leaves an empty model as reading would."""
        for name, (_, tensor) in self._tensors.items():
            path, _, attribute = name.rpartition(".")
            owner: Any = model.get_submodule(path)
            own = _copy_tensor(tensor, _OWNER, owner)
            setattr(owner, attribute, own)
            if vars(own).get("module") is owner:  # a layer of 4 bits holds the scales too
                vars(owner)["quant_state"] = own.quant_state
        for path, notes in copy.deepcopy(self._notes).items():
            vars(model.get_submodule(path)).update(notes)


def _name_tensors(model: Any) -> dict[str, Any]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def _copy_tensor(tensor: Any, owner: Any, new_owner: Any) -> Any:
    """Copies a tensor lazily, with its class and attributes, such as a quantized one's scales."""
    values = lazy_copy(tensor)
    own = make_like(tensor, values)
    replaced = {id(owner): new_owner}
    for each in vars(tensor).values():
        if isinstance(each, torch.Tensor) and storage_id(each) == storage_id(tensor):
            replaced[id(each)] = values
    vars(own).update(copy.deepcopy(vars(tensor), replaced))
    return own
