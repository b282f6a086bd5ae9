"""Starting a classic session or a Spark Connect one, and telling them apart."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyspark
from pyspark import SparkConf
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from cerebro.backend.spark.classic import ClassicCluster
from cerebro.backend.spark.cluster import SparkCluster, first_line
from cerebro.backend.spark.connect import ConnectCluster
from cerebro.checks import require_extra
from cerebro.credentials import has_credentials
from cerebro.errors import ConfigError, SearchFailed

_UI = "spark.ui.enabled"
_ONLY_ONE = "Give only one of master, spark.remote, and the variables MASTER and SPARK_REMOTE."


def find_cluster(given: Any) -> SparkCluster:
    """The application of a context or of either kind of session; for None, the active one."""
    connect = getattr(sys.modules.get("pyspark.sql.connect.session"), "SparkSession", None)
    classic = getattr(pyspark, "SparkContext", None)  # pyspark-client has none
    found = classic._active_spark_context if classic and given is None else given
    if connect and given is None:  # first, since a local Connect server has a context too
        found = connect.getActiveSession() or found
    if connect and isinstance(found, connect):
        return ConnectCluster(found)
    context = getattr(found, "sparkContext", found)
    if classic and isinstance(context, classic):
        return ClassicCluster(context)
    got = "none, and none is active" if given is None else repr(given)
    raise ConfigError(
        f"SparkBackend needs a SparkContext or a SparkSession; got {got}. Start one with "
        "SparkSession.builder.getOrCreate(), or use LocalBackend."
    )


@contextmanager
def classic_session(name: str, master: str | None, settings: dict[str, str]) -> Iterator[Any]:
    """A new session. Unless a setting asks, it has no web UI, which anyone could read."""
    if has_credentials(master):
        raise ConfigError(f"master is {master!r}, but Spark takes no credential there. Remove it.")
    if not hasattr(pyspark, "SparkContext"):
        raise ConfigError(
            'pyspark-client only connects to a server. Give a master such as "sc://HOST", or '
            "install pyspark."
        )
    quiet = {"spark.log.level": "ERROR", "spark.ui.showConsoleProgress": "false"}
    settings = {"spark.app.name": name} | quiet | settings
    if master:
        settings["spark.master"] = master
    builder = SparkSession.builder
    try:
        for key, value in settings.items():
            builder = builder.config(key, value)
    except PySparkException as error:
        raise ConfigError(f"{first_line(error)} {_ONLY_ONE}") from None
    try:
        _start_jvm(settings)
        builder = builder.config(_UI, settings.get(_UI, SparkConf().get(_UI, "false")))
        session = builder.getOrCreate()
    except Exception as error:  # no Java, or anything that the JVM may say
        raise SearchFailed(f"Spark did not start. It needs Java 17. {first_line(error)}") from None
    try:
        yield session
    finally:
        with suppress(Exception):  # the signal that ends a job may have ended the JVM too
            session.stop()


def _start_jvm(settings: dict[str, str]) -> None:
    """Start the JVM without the secret settings, since any user can read its command line."""
    shown = [
        (key, value) for key, value in settings.items() if not has_credentials(f"{key}={value}")
    ]
    pyspark.SparkContext._ensure_initialized(conf=SparkConf().setAll(shown))


@contextmanager
def connect_session(url: str, settings: dict[str, str]) -> Iterator[Any]:
    """A new session on the server at `url`. No message shows the URL, which may hold a token."""
    server = _parse_server(url)
    try:
        session = SparkSession.builder.remote(url).create()
    except PySparkException as error:
        raise ConfigError(f"{first_line(error)} {_ONLY_ONE}") from None
    in_use = threading.Event()
    session.client.set_retry_policies([_retries_while(in_use)])
    try:
        try:
            session.version  # noqa: B018  # the first request, which the server may refuse
        except PySparkException as error:
            raise SearchFailed(
                f"The Spark Connect server at {server} gave no session: {first_line(error)}"
            ) from None
        in_use.set()
        for key, value in settings.items():
            _set(session, key, value)
        yield session
    finally:
        in_use.clear()
        with suppress(Exception):  # the server may have gone
            session.stop()


def _parse_server(url: str) -> str:
    """The host and the port in a Spark Connect URL."""
    with require_extra("connect", "Spark Connect"):
        from pyspark.sql.connect.client import DefaultChannelBuilder
    try:
        return str(DefaultChannelBuilder(url).endpoint)
    except (PySparkException, ValueError):
        raise ConfigError(
            'master must name a Spark Connect server as "sc://HOST:PORT/;NAME=VALUE", where the '
            "port and the parameters may be left out."
        ) from None


def _retries_while(in_use: threading.Event) -> Any:
    """Spark's policy of trying a request again for ten minutes, but only while `in_use` is set.

    Otherwise a job with a wrong URL would wait that long in silence. So would one that ends after
    its server has gone, since Python waits for the client's threads.
    """
    from pyspark.sql.connect.client.retries import DefaultPolicy

    class Policy(DefaultPolicy):
        def can_retry(self, e: BaseException) -> bool:
            return in_use.is_set() and super().can_retry(e)

    return Policy(max_retries=300, max_backoff=2000)  # milliseconds


def _set(session: Any, key: str, value: str) -> None:
    try:
        session.conf.set(key, value)
    except PySparkException as error:
        raise ConfigError(
            f'The Spark Connect server does not let a session set "{key}". Set it where the '
            f"server is started. {first_line(error)}"
        ) from None
