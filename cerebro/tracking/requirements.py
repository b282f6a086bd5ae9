"""What to install in order to load a trained model elsewhere."""

import sys
from importlib.metadata import packages_distributions, version

import cerebro
from cerebro.models.artifact import ModelArtifact
from cerebro.training import frameworks
from cerebro.usercode.code import UserCode
from cerebro.usercode.digest import Digest, package_of
from cerebro.usercode.modules import is_own


def requirements_of(artifact: ModelArtifact) -> list[str]:
    """Cerebro, the model's framework and its builder's libraries, at the versions that are here.

    A build's label, as in "2.4.0+cpu", is left off, since PyPI has no such version.
    """
    names = set(frameworks.of_model(artifact).requirements(artifact.card))
    if artifact.rebuild:
        names |= _libraries_of(artifact.rebuild.code())
    pinned = [f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)]
    return [f"cerebro-hopper=={cerebro.__version__}", *pinned]


def _libraries_of(code: UserCode) -> set[str]:
    """The installed distributions that the code names, also in imports inside its functions.

    The user's own modules are pickled with it, and so need no install.
    """
    mentions = Digest(code, package_of(code.builder)).mentions
    packages = {name.partition(".")[0] for name in mentions} - {"cerebro"}
    installed = packages_distributions()
    return {
        distribution
        for package in packages
        if not is_own(sys.modules.get(package))
        for distribution in installed.get(package, ())
    }
