"""PyTorch's `Serving`. Its methods import PyTorch only when they need it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cerebro.models.artifact import Member, ModelArtifact
from cerebro.models.card import PRETRAINED_FILE, ModelCard
from cerebro.models.predictor import JointForward
from cerebro.models.signature import Signature
from cerebro.models.stored_model import StoredModel
from cerebro.torch.stored.pretrained import write_folder
from cerebro.training import frameworks
from cerebro.training.export.interface import DESCRIPTION_FILE, Interface, LoadedExport
from cerebro.training.serving.base import ExportForm, LoadedMember, Serving


class TorchServing(Serving):
    """A network's file is its `state_dict`, and an export is a `torch.export` archive."""

    file_suffix = ".safetensors"
    export_form = ExportForm("a torch.export archive", ".pt2")

    def load(self, member: Member) -> LoadedMember:
        from cerebro.torch.stored.model import LoadedTorch

        return LoadedTorch(member)

    def combine(
        self, models: Sequence[Any], signatures: Sequence[Signature], weights: Sequence[float]
    ) -> Any:
        from cerebro.torch.stored.averaging import Average

        return Average(models, signatures, weights).eval()

    def join_forwards(self, loaded: Sequence[Any]) -> JointForward | None:
        from cerebro.torch.stored.sharing import join_forwards

        return join_forwards(loaded)

    def pack(self, member: Member, strict: bool) -> Member:
        from cerebro.torch.stored.model import pack

        return pack(member, strict)

    def name_preprocessing(self, card: ModelCard) -> str | None:
        return "any collate_fn" if card.signature.is_by_column else None

    def digest_preprocessing(self, estimator: Any, signature: Signature) -> str:
        from cerebro.torch.stored.pickling import TorchPickler

        return TorchPickler(signature).digest(estimator.collate_fn)

    def load_state_dict(self, artifact: ModelArtifact) -> dict[str, Any]:
        """Reads the trained model's tensors by name, which needs no builder."""
        frameworks.named("torch").load()
        import safetensors.torch

        return dict(safetensors.torch.load(self.dump_network(artifact)))

    def join_files(self, artifact: ModelArtifact) -> bytes:
        """Names the tensors as the members' average does."""
        if len(artifact.members) == 1:
            return super().join_files(artifact)
        frameworks.named("torch").load()
        import safetensors.torch

        tensors: dict[str, Any] = {}
        for number, member in enumerate(artifact.members):
            own = safetensors.torch.load(member.model_file or b"")
            tensors |= {f"folds.{number}.{name}": tensor for name, tensor in own.items()}
        return bytes(safetensors.torch.save(tensors))

    def release_file(self, content: bytes, description: str) -> bytes:
        """Adds the description to the metadata in the file's header."""
        end = 8 + int.from_bytes(content[:8], "little")
        metadata = {"format": "pt", DESCRIPTION_FILE: description}
        header = json.dumps(json.loads(content[8:end]) | {"__metadata__": metadata}).encode()
        header += b" " * (-len(header) % 8)
        return len(header).to_bytes(8, "little") + header + content[end:]

    def write_network(self, artifact: ModelArtifact, path: Path) -> None:
        from cerebro.torch.stored.network import write_network

        write_network(artifact, path)

    def is_pretrained(self, stored: StoredModel) -> bool:
        return stored.has(PRETRAINED_FILE)

    def write_pretrained(self, stored: StoredModel, path: Path) -> None:
        write_folder(stored, path)

    def write_export(self, loaded: Sequence[Any], interface: Interface, path: Path) -> LoadedExport:
        from cerebro.torch.stored.export import write

        return write(loaded, interface, path)
