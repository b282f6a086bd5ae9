"""A trained model as the folder that `from_pretrained` loads.

The worker that stores the model puts that folder in a zip file, so writing it needs no builder. An
adapter is in there. A whole model's weights are not, since its own file has them.
"""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

from cerebro.errors import StoreError
from cerebro.models.card import ADAPTER_FILE, PRETRAINED_FILE
from cerebro.models.frozen import THIN, thin_out
from cerebro.models.signature import Signature
from cerebro.torch.estimator import Estimator
from cerebro.torch.hugging_face.pretrained import internals
from cerebro.torch.hugging_face.pretrained.loading import has_changed
from cerebro.torch.internals import storage_id
from cerebro.torch.stored.pretrained import ADAPTER_CONFIG, Recipe
from cerebro.training.export.interface import gist
from cerebro.training.frozen.weights import LEAST_BYTES, FrozenWeights
from cerebro.training.travel.kinds import Kind, Replaced, find_kinds
from cerebro.training.travel.walking import walk

_BASE_CONFIG = "base_config.json"  # beside a config.json, an adapter is taken for a whole model
_PROCESSORS = ("ProcessorMixin", "PreTrainedTokenizerBase", "PreprocessingMixin")  # by preference
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)\b")  # what peft adds to a weight's name


def dump_folder(
    estimator: Estimator,
    signature: Signature,
    frozen: FrozenWeights,
    scratch: Path,
) -> dict[str, bytes]:
    """Makes the zip file, by its name, unless the model is none of transformers' or peft's.

    The tokenizer's files are stored once for the search, as frozen weights are.
    """
    model = internals.unwrap_compiled(estimator.model)
    base = model.get_base_model() if _is_of(model, "PeftModel") else model
    if base is model and not isinstance(model, transformers.PreTrainedModel):
        return {}
    folder, shared = scratch / "pretrained", []
    folder.mkdir()
    try:
        processor = _find_processor(estimator)
        if processor is not None:
            processor.save_pretrained(folder)
            files = (each for each in folder.glob("*.*") if each.stat().st_size >= LEAST_BYTES)
            contents = [np.fromfile(file, "uint8") for file in files]
            shared += [(frozen.store(content), content) for content in contents]
        _name_classes(base, signature)
        recipe = Recipe(
            processor_of=getattr(base, "name_or_path", "") if processor is None else None
        )
        if not getattr(base, "peft_config", None) and not _learns_prompts(model):
            base.save_pretrained(folder, state_dict={})
            recipe = recipe._replace(
                tied=_list_tied(base), prefix=_find_prefix(estimator.model, base)
            )
        elif _save_adapter(model, base, folder):
            shared += [*frozen.shared_arrays()] * 2  # tied embeddings are saved twice
    except StoreError:
        raise
    except Exception as error:  # the model is stored all the same
        recipe = Recipe(failure=gist(error))
    content = _zip(folder, recipe)
    thin = thin_out(content, shared)
    return {PRETRAINED_FILE + THIN: thin} if thin else {PRETRAINED_FILE: content}


def _is_of(value: Any, name: str) -> bool:
    """Goes by a class's name, which imports nothing."""
    return any(each.__name__ == name for each in type(value).__mro__)


def _learns_prompts(model: Any) -> bool:
    return _is_of(model, "PeftModel") and model.active_peft_config.is_prompt_learning


def _find_processor(estimator: Estimator) -> Any:
    """Finds a Trainer's `processing_class`, or else the one that collating uses."""

    def kinds(cls: type) -> list[Kind]:
        return [kind for kind in find_kinds(cls) if not isinstance(kind, Replaced)]

    trainer = getattr(estimator, "trainer", None)
    if trainer and trainer.processing_class is not None:
        return trainer.processing_class
    collator = trainer.data_collator if trainer else estimator.collate_fn
    reached = [each.value for each in walk({"": collator}, kinds, [estimator.model])]
    return next((each for name in _PROCESSORS for each in reached if _is_of(each, name)), None)


def _name_classes(base: Any, signature: Signature) -> None:
    """Gives the config the labels that Cerebro has numbered, unless it has names for them."""
    config: Any = getattr(base, "config", None)
    names = list((getattr(config, "id2label", None) or {}).values())
    if names != [f"LABEL_{number}" for number in range(len(names))]:
        return
    for wire in signature.wires[len(signature.input_wires) :]:
        if wire.classes and len(wire.classes) == len(names):
            config.id2label = dict(enumerate(map(str, wire.classes)))
            config.label2id = {name: number for number, name in config.id2label.items()}


def _list_tied(base: Any) -> list[str]:
    """Lists the weights that `from_pretrained` ties to others, and that still are those."""
    tensors, tied = base.state_dict(), getattr(base, "all_tied_weights_keys", None) or {}
    pairs = ((name, source) for name, source in tied.items() if {name, source} <= tensors.keys())
    return [
        name for name, other in pairs if storage_id(tensors[name]) == storage_id(tensors[other])
    ]


def _find_prefix(model: Any, base: Any) -> str:
    """What comes before the base's names in the `state_dict`, once its adapter is merged in."""
    return next(name and f"{name}." for name, module in model.named_modules() if module is base)


def _save_adapter(model: Any, base: Any, folder: Path) -> bool:
    """Saves the adapter, with the base's settings. Returns whether it has frozen weights too."""
    is_resized = _is_resized(base)
    options = {"save_embedding_layers": is_resized} if base is not model else {}
    model.save_pretrained(folder, **options)
    if isinstance(base, transformers.PreTrainedModel):
        base.config.to_json_file(folder / _BASE_CONFIG)
        if base.can_generate():
            base.generation_config.save_pretrained(folder)
    changed = _list_changed(model, base)
    lacking = _find_lacking(model, base, changed)
    for config in folder.rglob(ADAPTER_CONFIG) if lacking else ():
        file = config.with_name(ADAPTER_FILE)
        tensors = lacking | safetensors.torch.load(file.read_bytes())
        safetensors.torch.save_file(tensors, file, {"format": "pt"})
    return is_resized or bool(changed)


def _is_resized(base: Any) -> bool:
    """Whether the vocabulary has another size than the checkpoint's. peft would ask the hub."""
    try:
        config = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
        return bool(config.vocab_size != base.config.vocab_size)
    except (AttributeError, OSError, ValueError):
        return False


def _list_changed(model: Any, base: Any) -> set[str]:
    """Lists the frozen weights that the user's code has written to, as for a new token.

    What peft has done to a layer, in merging or in a start such as PiSSA's, is left to peft.
    """
    starts = [getattr(config, "init_lora_weights", True) for config in model.peft_config.values()]
    is_pefts = any(start not in (True, False, "gaussian") for start in starts)
    is_pefts |= any(getattr(module, "merged_adapters", None) for module in base.modules())
    return {
        name
        for name, parameter in base.named_parameters()
        if type(parameter) is torch.nn.Parameter  # and so not quantized
        and not (parameter.requires_grad or (is_pefts and ".base_layer." in name))
        and has_changed(base, _WRAPPERS.sub("", name), parameter)
    }


def _find_lacking(model: Any, base: Any, changed: set[str]) -> dict[str, Any]:
    """Finds the base's weights that neither its checkpoint nor peft would give a later load.

    They are those that train, such as a head outside `modules_to_save`, those that were drawn at
    random, and the `changed`. Loading an adapter sets any weight that its file names.
    """
    is_pretrained = any(map(internals.was_read, base.parameters()))
    of_adapters = {*model.peft_config, "original_module"}
    prefix = "base_model.model." if base is model else _find_prefix(model, base)

    def is_drawn(parameter: Any) -> bool:
        return is_pretrained and not internals.was_read(parameter)

    return {
        prefix + name: parameter.detach().to("cpu", copy=True).contiguous()
        for name, parameter in base.named_parameters()
        if of_adapters.isdisjoint(name.split("."))
        and parameter.is_floating_point()
        and (parameter.requires_grad or name in changed or is_drawn(parameter))
    }


def _zip(folder: Path, recipe: Recipe) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.comment = json.dumps(recipe._asdict()).encode()
        for file in sorted(folder.rglob("*")):
            if file.is_file():
                archive.writestr(
                    zipfile.ZipInfo(file.relative_to(folder).as_posix()), file.read_bytes()
                )
    return stream.getvalue()
