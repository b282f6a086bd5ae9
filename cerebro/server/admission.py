"""What a job from the network may use, and the checks that it passes before it is queued."""

import os
import re
import symtable
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cerebro.checks import listed, suggestion
from cerebro.credentials import hide_credentials
from cerebro.errors import ConfigError
from cerebro.jobs import assembly, schema
from cerebro.storage.addresses import is_uri
from cerebro.storage.search_folder import check_name
from cerebro.worker.devices import visible_cores
from cerebro.worker.gpus import visible_gpus

# Other settings can load code, or run commands.
_SPARK_SETTINGS = re.compile(
    r"spark\.((executor|driver)\.(cores|instances|memory|memoryOverhead)|cores\.max|task\.cpus"
    r"|(executor|task)\.resource\.gpu\.amount|sql\.shuffle\.partitions|ui\.enabled)"
)
_LOCAL_MASTER = re.compile(r"local(\[(\*|[1-9]\d?)\])?")
_SQLITE = "sqlite:///"
_ALIKE = "Start the server with one that matches, in its credentials too."


class Admission:
    """Checks that a submitted job uses only the files and addresses that the server allows.

    Relative paths start at `home`. `roots` are further folders or URIs. Any credential that a job
    can have is thus in a root or an address, so none needs to be stored with the job.
    """

    def __init__(self, home: Path, roots: Sequence[str], addresses: Sequence[str]) -> None:
        self.home = home.resolve()
        self._uris = [root.rstrip("/") for root in roots if is_uri(root)]
        folders = [Path(root).expanduser().resolve() for root in roots if not is_uri(root)]
        for folder in folders:
            if not folder.is_dir():
                raise ConfigError(f"--root must be a folder or a URI; {folder} is neither.")
        self._folders = [self.home, *folders]
        self._addresses = set(addresses)
        self._by_stored_form: dict[str, str] = {}
        for uri in (*self._uris, *addresses):
            if self._by_stored_form.setdefault(hide_credentials(uri), uri) != uri:
                raise ConfigError(f"{uri} is given twice, with different credentials. Give one.")

    def restore_credentials(self, uri: str) -> str:
        """Put back into a stored job's URI the credentials of its root or allowed address."""
        for stored in sorted(self._by_stored_form, key=len, reverse=True):
            if f"{uri}/".startswith(f"{stored}/"):
                return self._by_stored_form[stored] + uri.removeprefix(stored)
        return uri

    def admit(self, job: schema.Job, folder: Path, begun: bool = False, kept: bool = False) -> None:
        """Check the job, or raise a ConfigError that names the key. No user's code is run.

        A search that has `begun` has its rows in the store, and may have `kept` its builder there.
        """
        if job.name is not None:
            check_name(job.name)
        if not kept:
            self._check_function("estimator", job.estimator, folder)
            for key in ("scorer", "predict"):
                if (reference := getattr(job.search, key)) is not None:
                    self._check_function(f"search.{key}", reference, folder)
        if not begun:
            for key in ("path", "validation_data"):
                path = getattr(job.data, key)
                if path is not None:
                    self._check_data(f"data.{key}", path, folder)
        self._check_backend(job.backend)
        if job.mlflow and (uri := job.mlflow.tracking_uri) is not None:
            if uri.startswith(_SQLITE) and not set(uri) & set("?%") and uri.count("://") == 1:
                self._inside("mlflow.tracking_uri", uri.removeprefix(_SQLITE), folder)
            else:
                self._check_address("mlflow.tracking_uri", uri)
        assembly.make_search(job, folder, _unbuilt, assembly.stand_in(job), 0, (_unscored, None))

    def _inside(self, key: str, path: str, folder: Path) -> Path:
        """`path` with its links resolved. Raises a ConfigError unless it is under a root."""
        try:
            real = Path(assembly.resolve_path(path, folder)).resolve()
            real.exists()
        except (OSError, ValueError, RuntimeError):
            raise ConfigError(f'"{key}" is not a path that can be used; got {path!r}.') from None
        if is_uri(path) or not any(real.is_relative_to(root) for root in self._folders):
            raise ConfigError(
                f'"{key}" must lie under the folder that the server was started in, or under a '
                f"--root; got {path!r}."
            )
        return real

    def _check_function(self, key: str, reference: str, folder: Path) -> None:
        source, _, name = reference.rpartition(":")
        is_file = source.endswith(".py") and not is_uri(source)
        if not name.isidentifier() or not (
            is_file or all(map(str.isidentifier, source.split(".")))
        ):
            raise ConfigError(f'"{key}" must be like "model.py:build"; got {reference!r}.')
        stem = source.replace(".", "/")
        paths = [source] if is_file else [f"{stem}/__init__.py", f"{stem}.py"]
        files = [self._inside(key, path, folder) for path in paths]
        for package in () if is_file else Path(stem).parents[:-1]:
            self._inside(key, f"{package}/__init__.py", folder)
        file = next((file for file in files if file.is_file()), None)
        if file is None:
            raise ConfigError(f'"{key}" names {paths[-1]}, and there is no such file.')
        if not is_file and (loaded := source.partition(".")[0]) in sys.modules:
            raise ConfigError(f'"{key}": "{loaded}" is a library\'s name. Give the file\'s path.')
        try:
            text = file.read_bytes()
            names = symtable.symtable(text, paths[-1], "exec").get_identifiers()  # type: ignore[arg-type]
        except (OSError, SyntaxError, ValueError) as error:
            raise ConfigError(f'"{key}" names a file that cannot be run: {error}.') from None
        if name not in names and b"import *" not in text:
            raise ConfigError(f'"{key}": {source} has no "{name}".{suggestion(name, names)}')

    def _check_data(self, key: str, path: str, folder: Path) -> None:
        if is_uri(path):
            under = any(f"{path}/".startswith(f"{root}/") for root in self._uris)
            if not under or ".." in path.split("/") or set(path) & set("?#%\\"):
                raise ConfigError(
                    f'"{key}" must be a plain URI under a --root; got {path!r}. {_ALIKE}'
                )
            return
        real = self._inside(key, path, folder)
        if not real.exists():
            raise ConfigError(f'"{key}" names {path!r}, and there is no such file or folder.')
        self._check_links(key, real, set())

    def _check_links(self, key: str, top: Path, seen: set[Path]) -> None:
        """Check that no link under `top` leads out of the roots."""
        seen.add(top)
        for parent, folders, files in os.walk(top):
            for link in filter(Path.is_symlink, (Path(parent, name) for name in folders + files)):
                target = self._inside(key, str(link), top)
                if target not in seen:
                    self._check_links(key, target, seen)

    def _check_backend(self, backend: schema.Backend) -> None:
        most = max(8, 2 * len(visible_cores()), 2 * len(visible_gpus()))
        elsewhere = {k: v for k, v in backend.given().items() if k in ("master", "address")}
        for key, address in elsewhere.items():
            if not (key == "master" and _LOCAL_MASTER.fullmatch(address)):
                self._check_address(f"backend.{key}", address)
        if backend.kind != "spark" and not elsewhere and (backend.workers or 0) > most:
            raise ConfigError(f'"backend.workers" must be at most {most} on this machine.')
        settings = assembly.flatten_settings(backend.conf or {})
        if refused := [key for key in settings if not _SPARK_SETTINGS.fullmatch(key)]:
            raise ConfigError(
                f'"backend.conf" may only size the cluster here, and has {listed(refused)}. Put '
                "those in the server's spark-defaults.conf."
            )

    def _check_address(self, key: str, address: str) -> None:
        if address not in self._addresses:
            raise ConfigError(
                f'"{key}" is {address!r}, which the server has no --allow for. {_ALIKE}'
            )


def _unbuilt(params: dict[str, Any]) -> Any:
    """Stands in for the builder while a search's other arguments are checked."""


def _unscored(y_true: Any, y_pred: Any) -> Any:
    """Stands in for the scorer while a search's other arguments are checked."""
