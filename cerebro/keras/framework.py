"""Keras as a `Framework`. Its methods import Keras only when they need it."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from cerebro.errors import ConfigError
from cerebro.keras import backends
from cerebro.keras.backends import choice
from cerebro.keras.estimator import Estimator
from cerebro.keras.session import Registry, Session, global_settings
from cerebro.keras.stored.serving import KerasServing
from cerebro.layout import Layout
from cerebro.training.framework import Environment, Framework, Weight
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.runners.base import GroupMember, Runner
from cerebro.training.trial_model import TrialModel
from cerebro.usercode.quiet import quiet_import
from cerebro.usercode.surroundings import Setting

if TYPE_CHECKING:
    from cerebro.keras.trial_model import KerasTrialModel

_BACKEND = "keras_backend"


class Keras(Framework, Runner):
    """Keras 3, on TensorFlow or JAX. Its trials share compiled steps, and take them in turn."""

    name, estimator, serving = "keras", Estimator, KerasServing()

    def environment(self) -> Environment:
        _require_keras()
        return {_BACKEND: choice.chosen_backend()}

    def settings(self) -> Session:
        return Session.current()

    def registrations(self) -> Registry:
        return Registry.current()

    def adopt(self, environment: Environment) -> None:
        _require_keras()
        choice.adopt(environment[_BACKEND])

    def load(self) -> None:
        _require_keras()
        with quiet_import():
            backends.current()
            import cerebro.keras.trial_model  # noqa: F401

    def find_gpu_fault(self) -> str | None:
        return backends.current().find_gpu_fault()

    @contextmanager
    def contained(self) -> Iterator[None]:
        from cerebro.keras.building import contained

        with contained():
            yield

    def global_settings(self) -> Mapping[str, Setting]:
        return global_settings() | backends.current().global_settings()

    @contextmanager
    def building(self, seed: int) -> Iterator[None]:
        from cerebro.keras.internals import noting_default_jit, start_afresh

        start_afresh(seed)
        with noting_default_jit():
            yield

    def run(self, members: Sequence[GroupMember]) -> None:
        super().run(members)
        for member in members:
            if member.hop.kind == "train" and member.error is None:
                member.findings["alone"] = cast(
                    "KerasTrialModel", member.trial.model
                ).steps.obstacle

    def find_estimator(self, built: Any) -> Estimator | None:
        import keras

        if not isinstance(built, keras.Model):
            return None
        if not built.compiled:
            raise ConfigError(
                f"The builder returned {type(built).__name__} uncompiled, but it must return a "
                "compiled model or a cerebro.keras.Estimator. Call model.compile first, or end it "
                "with: return Estimator(model=model, optimizer=..., loss=...)"
            )
        return Estimator(model=built)

    def trial_model(
        self, estimator: Any, layout: Layout, num_epochs: int, sharing: Sharing
    ) -> TrialModel:
        from cerebro.keras.trial_model import KerasTrialModel

        return KerasTrialModel(estimator, layout, num_epochs, sharing)

    def initial_weights(self, estimator: Any, layout: Layout) -> list[Weight]:
        from cerebro.keras.binding import bind
        from cerebro.keras.building import compile_model

        bind(compile_model(estimator), layout)
        return [Weight(np.asarray(w.numpy()), w.trainable) for w in estimator.model.weights]


def _require_keras() -> None:
    if importlib.util.find_spec("keras") is None:
        raise ConfigError('Keras needs an extra: pip install "cerebro-hopper[keras]"')


FRAMEWORK = Keras()
