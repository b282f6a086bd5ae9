"""What to install in order to load a trained model elsewhere."""

import sys
from importlib.metadata import packages_distributions, version

import cerebro
from cerebro.models.artifact import ModelArtifact
from cerebro.training import frameworks
from cerebro.usercode.modules import is_own


def requirements_of(artifact: ModelArtifact) -> list[str]:
    """Cerebro, a standalone model's framework and its code's libraries, at the versions here.

    A build's label, as in "2.4.0+cpu", is left off, since PyPI has no such version. The user's own
    modules are pickled with the model, and so need no install.
    """
    names = set(frameworks.of_model(artifact).requirements(artifact.card))
    installed = packages_distributions()
    for package in set(artifact.libraries) - {"cerebro"}:
        if not is_own(sys.modules.get(package)):
            names.update(installed.get(package, ()))
    pinned = [f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)]
    return [f"cerebro-hopper=={cerebro.__version__}", *pinned]
