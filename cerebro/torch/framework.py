"""PyTorch as a `Framework`. Its methods import PyTorch only when they need it."""

import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from cerebro.errors import ConfigError
from cerebro.layout import Layout
from cerebro.torch.estimator import Estimator
from cerebro.torch.stored.serving import TorchServing
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.framework import Environment, Framework, Weight
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.runners.base import GroupMember, Runner
from cerebro.training.trial_model import TrialModel
from cerebro.usercode.surroundings import Setting

_TOO_LARGE = "The model itself does not fit. Use a smaller one, or weights in bfloat16."


class Torch(Framework, Runner):
    """PyTorch, on a CPU or one CUDA device."""

    name, estimator, serving = "torch", Estimator, TorchServing()
    predicts_in_passing = reads_datasets = True

    def environment(self) -> Environment:
        _require_torch()
        return {}

    def adopt(self, environment: Environment) -> None:
        _require_torch()

    def load(self) -> None:
        _require_torch()
        import cerebro.torch.fused.runner  # noqa: F401

    def find_gpu_fault(self) -> str | None:
        import torch

        if torch.cuda.is_available():
            return None
        if torch.version.cuda is None:
            return f"PyTorch {torch.__version__} has no CUDA. Install a build that has, as PyPI's."
        return (
            f"PyTorch finds no GPU. It needs a driver for CUDA {torch.version.cuda}: upgrade the "
            "driver, or install a build for an earlier CUDA."
        )

    def has_broken_gpu(self) -> bool:
        import torch

        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False

    def release_memory(self) -> None:
        import torch

        torch.cuda.empty_cache()

    @contextmanager
    def using_threads(self, threads: int) -> Iterator[None]:
        """Dask's nanny would hold it to one."""
        import torch

        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    @contextmanager
    def contained(self) -> Iterator[None]:
        from cerebro.torch.state.generators import Generators

        with Generators.current().in_use():
            yield

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        from cerebro.torch.state.generators import Generators

        with Generators.seeded(seed).in_use():
            yield

    def global_settings(self) -> Mapping[str, Setting]:
        from cerebro.torch.hugging_face.internals import ACCELERATE_SETTINGS
        from cerebro.torch.state.settings import SETTINGS

        return SETTINGS | ACCELERATE_SETTINGS

    @contextmanager
    def building(self, seed: int) -> Iterator[None]:
        from cerebro.torch.hugging_face.building import quiet_trainers
        from cerebro.torch.internals import numbering_hooks_alike
        from cerebro.torch.memory import freeing_on_overflow
        from cerebro.torch.state.generators import seed_all

        seed_all(seed)
        with freeing_on_overflow(_TOO_LARGE), numbering_hooks_alike(), quiet_trainers():
            yield

    def find_estimator(self, built: Any) -> Estimator | None:
        from cerebro.torch.hugging_face.building import is_trainer

        if not is_trainer(built):
            return None
        from cerebro.torch.hugging_face.estimator import TrainerEstimator

        return TrainerEstimator(built)

    def share_bases(self, builder: Any, bases: dict[str, Any]) -> AbstractContextManager[object]:
        named = getattr(getattr(builder, "__code__", None), "co_names", ())  # it may import it
        if not (sys.modules.get("transformers") or "transformers" in named):
            return nullcontext()
        try:
            from cerebro.torch.hugging_face.pretrained.loading import Bases
        except ImportError:  # the builder's own import says why
            return nullcontext()
        own: Bases = bases.setdefault(self.name, Bases())
        return own.in_use()

    def trial_model(
        self, estimator: Any, layout: Layout, num_epochs: int, sharing: Sharing
    ) -> TrialModel:
        from cerebro.torch.memory import freeing_on_overflow
        from cerebro.torch.trial_model import TorchTrialModel

        kind: type[TorchTrialModel] = estimator._trial_model_class() or TorchTrialModel
        with freeing_on_overflow(_TOO_LARGE):
            return kind(estimator, layout, num_epochs, sharing)

    def make_group_key(self, trial: BuiltTrial) -> str | None:
        from cerebro.torch.fused.runner import make_group_key

        return make_group_key(trial)

    def run(self, members: Sequence[GroupMember]) -> None:
        from cerebro.torch.fused.runner import run_group

        run_group(members)

    def initial_weights(self, estimator: Any, layout: Layout) -> list[Weight]:
        from cerebro.torch.binding import shape_lazy_weights
        from cerebro.torch.state.weights import Weights
        from cerebro.torch.tensors import to_array

        weights = Weights(estimator)
        shape_lazy_weights(estimator, layout)
        return [Weight(to_array(each), each.requires_grad) for each in weights.tensors()]


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError('PyTorch needs an extra: pip install "cerebro-hopper[torch]"')


FRAMEWORK = Torch()
