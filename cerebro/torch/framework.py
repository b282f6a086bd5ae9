"""PyTorch as a `Framework`. Its methods import PyTorch only when they need it."""

import importlib.util
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cerebro.errors import ConfigError
from cerebro.layout import Layout
from cerebro.models.artifact import ModelArtifact, PredictingParts
from cerebro.models.card import ModelCard
from cerebro.models.predictor import Forward
from cerebro.models.signature import Signature
from cerebro.torch.estimator import Estimator
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.export.interface import DESCRIPTION_FILE, Interface, LoadedExport
from cerebro.training.export.network import describe_network
from cerebro.training.framework import Environment, ExportForm, Framework, Weight
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.spec import builders_settings
from cerebro.training.trial_model import TrialModel
from cerebro.usercode.surroundings import Setting

_TOO_LARGE = "The model itself does not fit. Use a smaller one, or weights in bfloat16."


class Torch(Framework):
    """PyTorch, on a CPU or one CUDA device."""

    name, estimator, file_suffix = "torch", Estimator, ".safetensors"
    export_form = ExportForm("a torch.export archive", ".pt2")

    def environment(self) -> Environment:
        _require_torch()
        return {}

    def adopt(self, environment: Environment) -> None:
        _require_torch()

    def load(self) -> None:
        _require_torch()
        import cerebro.torch.trial_model  # noqa: F401

    @contextmanager
    def contained(self) -> Iterator[None]:
        from cerebro.torch.state.generators import Generators

        with Generators.current().in_use():
            yield

    def global_settings(self) -> Mapping[str, Setting]:
        from cerebro.torch.state.settings import SETTINGS

        return SETTINGS

    @contextmanager
    def building(self, seed: int) -> Iterator[None]:
        from cerebro.torch.memory import freeing_on_overflow
        from cerebro.torch.state.generators import seed_all

        seed_all(seed)
        with freeing_on_overflow(_TOO_LARGE):
            yield

    def trial_model(
        self, estimator: Any, layout: Layout, num_epochs: int, sharing: Sharing
    ) -> TrialModel:
        from cerebro.torch.memory import freeing_on_overflow
        from cerebro.torch.trial_model import TorchTrialModel

        with freeing_on_overflow(_TOO_LARGE):
            return TorchTrialModel(estimator, layout, num_epochs, sharing)

    def initial_weights(self, estimator: Any, layout: Layout) -> list[Weight]:
        from cerebro.torch.binding import bind
        from cerebro.torch.state.weights import Weights
        from cerebro.torch.tensors import to_array

        weights = Weights(estimator)
        bind(estimator, layout)
        return [Weight(to_array(each), each.requires_grad) for each in weights.tensors()]

    def load_model(self, artifact: ModelArtifact) -> Any:
        self.load()
        from cerebro.torch.stored.model import load

        return load(artifact).model

    def tolerance(self, artifact: ModelArtifact) -> float:
        from cerebro.torch.stored.model import rebuild, tolerance_of

        return tolerance_of(rebuild(artifact), artifact)

    def state_dict(self, artifact: ModelArtifact) -> dict[str, Any]:
        """The trained model's tensors by name, which need no builder."""
        self.load()
        from cerebro.torch.stored.model import state_dict

        if not artifact.other_folds:
            return state_dict(self.exported(artifact))
        return {
            f"folds.{number}.{name}": tensor
            for number, fold in enumerate(artifact.members)
            for name, tensor in self.state_dict(fold).items()
        }

    def evaluator(self, artifact: ModelArtifact) -> Evaluator:
        self.load()
        from cerebro.torch.evaluator import TorchEvaluator
        from cerebro.torch.metrics import Metrics
        from cerebro.torch.stored.model import load

        estimator = load(artifact)
        return TorchEvaluator(estimator, artifact.card.signature, Metrics(estimator))

    def averaging(self, models: Sequence[Any], signatures: Sequence[Signature]) -> Any:
        from cerebro.torch.stored.averaging import Average

        return Average(models, signatures).eval()

    def predicting_parts(self, artifact: ModelArtifact, strict: bool) -> PredictingParts:
        from cerebro.torch.stored.model import predicting_parts

        return predicting_parts(artifact, strict)

    def digest_preprocessing(self, estimator: Any, signature: Signature) -> str:
        from cerebro.torch.stored.pickling import TorchPickler

        return TorchPickler(signature).digest(estimator.collate_fn)

    def release_file(self, content: bytes, signatures: Sequence[Signature]) -> bytes:
        """Adds the network's description to the metadata in the file's header."""
        end = 8 + int.from_bytes(content[:8], "little")
        metadata = {"format": "pt", DESCRIPTION_FILE: describe_network(signatures)}
        header = json.dumps(json.loads(content[8:end]) | {"__metadata__": metadata}).encode()
        header += b" " * (-len(header) % 8)
        return len(header).to_bytes(8, "little") + header + content[end:]

    def forward(self, artifact: ModelArtifact) -> Forward:
        self.load()
        from cerebro.torch.stored.model import TorchForward

        return TorchForward(artifact)

    def exported(self, artifact: ModelArtifact) -> bytes:
        if not artifact.other_folds:
            return super().exported(artifact)
        tensors = self.state_dict(artifact)
        import safetensors.torch

        signatures = [member.card.signature for member in artifact.members]
        return self.release_file(bytes(safetensors.torch.save(tensors)), signatures)

    def preprocessing(self, card: ModelCard) -> str | None:
        return "any collate_fn" if card.signature.is_by_column else None

    def write_export(
        self, artifact: ModelArtifact, interface: Interface, path: Path
    ) -> LoadedExport:
        from cerebro.torch.stored.export import write
        from cerebro.torch.stored.model import rebuild

        with builders_settings(rebuild(artifact)):
            return write(artifact, interface, path)

    def write_network(self, artifact: ModelArtifact, path: Path) -> None:
        self.load()
        from cerebro.torch.stored.model import rebuild
        from cerebro.torch.stored.network import write_network

        with builders_settings(rebuild(artifact)):
            write_network(artifact, path)

    def requirements(self, card: ModelCard) -> list[str]:
        return ["torch"]


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError('PyTorch needs an extra: pip install "cerebro-hopper[torch]"')


FRAMEWORK = Torch()
