"""What to install in order to load a trained model elsewhere."""

import sys
from importlib.metadata import packages_distributions, version

import cerebro
from cerebro.models.artifact import ModelArtifact
from cerebro.usercode.modules import is_own


def list_requirements(artifact: ModelArtifact) -> list[str]:
    """Cerebro, a standalone model's framework and its code's libraries, at the versions here.

    A build's label, as in "2.4.0+cpu", is left off, since PyPI has no such version. The user's own
    modules are pickled with the model, and so need no install.
    """
    card, installed, names = artifact.card, packages_distributions(), set[str]()
    packages = {card.framework, f"cerebro_{card.framework}", card.backend or card.framework}
    packages.update(*(member.libraries for member in artifact.members))
    for package in packages - {"cerebro"}:
        if not is_own(sys.modules.get(package)):
            names.update(installed.get(package, ()))
    pinned = [f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)]
    return [f"cerebro-hopper=={cerebro.__version__}", *pinned]
