"""The stores that users make. They only name a place: `OpenStore` has the operations."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from cerebro.checks import check_integer
from cerebro.errors import ConfigError
from cerebro.storage.addresses import parse
from cerebro.storage.open_store import OpenStore, PathLike, local_folder


class Store:
    """Holds prepared data, journals, checkpoints, models and logs.

    Args:
        uri: A folder, or a URI that starts with file:, dbfs:, hdfs:, s3:, gs: or abfs:.
        train_path: Prepared training data; `<uri>/train_data` by default.
        val_path: Prepared validation data; `<uri>/val_data` by default.
        runs_path: One folder for each search; `<uri>/runs` by default.
        temp_dir: A folder on each machine for staging and caches; the system's by default.
        **options: For HDFS, `user`, `kerb_ticket` and `extra_conf`. For the clouds, the arguments
            of pyarrow's `S3FileSystem`, `GcsFileSystem` or `AzureFileSystem`. They go to the
            workers, and are never stored or shown.

    >>> store = Store("s3://bucket/experiments", region="eu-west-1")
    """

    def __init__(
        self,
        uri: PathLike,
        train_path: PathLike | None = None,
        val_path: PathLike | None = None,
        runs_path: PathLike | None = None,
        temp_dir: PathLike | None = None,
        **options: Any,
    ) -> None:
        self._open = OpenStore(uri, train_path, val_path, runs_path, temp_dir, **options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.prefix_path!r})"

    @property
    def prefix_path(self) -> str:
        """The store's absolute path, or its URI without credentials or options."""
        return self._open.prefix_path

    @property
    def train_path(self) -> str:
        """Where `prepare_data` writes the training rows."""
        return self._open.train_path

    @property
    def val_path(self) -> str:
        """Where it writes the validation rows."""
        return self._open.val_path

    @property
    def runs_path(self) -> str:
        """The folder of the searches. TensorBoard's logs are in `logs` under it."""
        return self._open.runs_path


class LocalStore(Store):
    """A store in a folder. On a cluster, every machine must see it at the same path.

    `Store` has the arguments.

    >>> store = LocalStore("experiments")
    """

    def __init__(
        self,
        prefix_path: PathLike,
        train_path: PathLike | None = None,
        val_path: PathLike | None = None,
        runs_path: PathLike | None = None,
        temp_dir: PathLike | None = None,
    ) -> None:
        prefix_path = local_folder("prefix_path", prefix_path)
        super().__init__(prefix_path, train_path, val_path, runs_path, temp_dir)


class HDFSStore(Store):
    """A store on HDFS. It needs the `hdfs` extra. `Store` has the other arguments.

    Args:
        prefix_path: As in "hdfs://master:9000/experiments", or a path on the default name node.
        host: The name node, if the path has none. By default Hadoop's configuration says.
        port: The name node's port.
        user: Whom the whole process acts as on HDFS; its own user by default.
        kerb_ticket: The path of a Kerberos ticket cache, on every machine.
        driver: Has no effect, and warns: the client needs neither libhdfs nor a JVM.
        extra_conf: Hadoop settings, over those in HADOOP_CONF_DIR.

    >>> store = HDFSStore("hdfs://master:9000/experiments")
    """

    def __init__(
        self,
        prefix_path: str,
        train_path: str | None = None,
        val_path: str | None = None,
        runs_path: str | None = None,
        temp_dir: PathLike | None = None,
        host: str | None = None,
        port: int | None = None,
        user: str | None = None,
        kerb_ticket: str | None = None,
        driver: str | None = None,
        extra_conf: Mapping[str, Any] | None = None,
    ) -> None:
        if driver is not None:
            warnings.warn(f"driver={driver!r} has no effect: HDFS needs no driver.", stacklevel=2)
        uri = _add_name_node(prefix_path, host, port)
        options = {"user": user, "kerb_ticket": kerb_ticket, "extra_conf": extra_conf}
        given: dict[str, Any] = {name: value for name, value in options.items() if value}
        super().__init__(uri, train_path, val_path, runs_path, temp_dir, **given)


def opened(store: Any) -> OpenStore:
    """The `OpenStore` of a user's `store` argument."""
    if isinstance(store, str | os.PathLike):
        return OpenStore(store)
    if isinstance(store, Store):
        return store._open
    if isinstance(store, OpenStore):
        return store
    raise ConfigError(f'store must be a store, such as LocalStore("experiments"); got {store!r}.')


def _add_name_node(path: Any, host: str | None, port: int | None) -> str:
    """The store's URI, with `host` and `port` in it."""
    uri = f"hdfs://{path}" if isinstance(path, str) and path.startswith("/") else path
    address = parse("prefix_path", uri)
    if address.kind != "hdfs":
        raise ConfigError(
            'prefix_path must be like "hdfs://master:9000/data", or "/data" on the default name '
            f"node; got {address.path if '://' in str(path) else path}."
        )
    own_host, _, own_port = address.volume.removeprefix("hdfs://").partition(":")
    given_host = "" if host in (None, "default") else str(host).removeprefix("hdfs://")
    given_port = str(check_integer("port", port)) if port else ""
    for own, given in ((own_host, given_host), (own_port, given_port)):
        if own and given and own != given:
            raise ConfigError(f"prefix_path has {own}, but host or port has {given}. Give one.")
    if not (given_host or given_port):
        return str(uri)
    if not (own_host or given_host):
        raise ConfigError(f"port is {port}, but there is no host. Give the name node's too.")
    node = ":".join(filter(None, (own_host or given_host, own_port or given_port)))
    return f"hdfs://{node}{address.path.removeprefix(address.volume)}"
