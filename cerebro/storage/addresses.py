"""Reading the paths and URIs that users give, and keeping their secrets out of them."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from cerebro.errors import ConfigError

_KINDS = {"hdfs": "hdfs", "s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_KINDS |= {"abfs": "abfs", "abfss": "abfs"}
_SHORT_URI = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*):(?P<path>/.*)", re.DOTALL)
_URI = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*)://(?:(?P<user>[^/:@]+):(?!\d+/[^@]*=)(?P<password>[^@]*)@)?"
    r"(?P<authority>[^/?]*)(?P<path>[^?]*)(?:\?(?P<query>.*))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class Address:
    """A parsed path or URI.

    `path` is absolute, and safe to show. `options` are whatever else was in the URI.
    """

    kind: str
    path: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def volume(self) -> str:
        """A name that is equal for addresses that one connection reaches."""
        if self.kind in ("hdfs", "abfs"):
            return f"{self.kind}://{self.path.split('/')[2].rpartition('@')[2]}"
        return self.kind


def is_uri(text: str) -> bool:
    """Whether it starts with a scheme, as "s3://bucket" and "dbfs:/data" do."""
    return "://" in text or bool(_SHORT_URI.match(text))


def parse(name: str, value: Any) -> Address:
    """The address of a path or a URI. `name` is the argument's, for errors."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigError(f"{name} must be a path or a URI; got {value!r}.")
    text = _spell_out(name, os.fspath(value))
    uri = _URI.fullmatch(text)
    if uri is None:
        return Address("file", str(Path(text).expanduser().resolve()))
    kind, authority = _KINDS.get(uri["scheme"].lower()), uri["authority"]
    if kind is None:
        raise ConfigError(
            f"{name} starts with {uri['scheme']}://, but Cerebro reaches only file://, dbfs:/, "
            "hdfs://, s3://, gs:// and abfs://. Mount it, and give the folder."
        )
    inner = posixpath.normpath("/" + uri["path"].lstrip("/")).rstrip("/")
    if not authority and (kind != "hdfs" or re.fullmatch(r"/[^/:]+:\d+(/.*)?", inner)):
        what = "name node" if kind == "hdfs" else "bucket"
        raise ConfigError(
            f'{name} has an extra slash after "{kind}://", where the {what} belongs. Write '
            f'"{kind}://{inner[1:].rpartition("@")[2]}".'
        )
    if kind == "hdfs" and ":" in inner:
        raise ConfigError(f'{name} has a ":" after its name node, which HDFS does not allow.')
    options: dict[str, Any] = {
        key: _parse_option(text) for key, text in parse_qsl(uri["query"] or "")
    }
    if uri["user"] is not None:
        if kind != "s3":
            raise ConfigError(f"{name} holds a password. Pass credentials as options of Store.")
        options |= {"access_key": unquote(uri["user"]), "secret_key": unquote(uri["password"])}
    elif kind == "hdfs" and "@" in authority:
        options["user"], _, authority = authority.rpartition("@")
    return Address(kind, f"{kind}://{authority}{inner}", options)


def _spell_out(name: str, text: str) -> str:
    """A plain path, or a URI with both slashes, for each of the forms that Spark reads."""
    short = _SHORT_URI.fullmatch(text)
    if short is None:
        return text
    scheme, path = short["scheme"].lower(), short["path"]
    if scheme == "file":
        return re.sub(r"^//(localhost(?=/))?", "", path)
    if scheme == "dbfs":
        return _find_databricks_mount(name, "/" + path.lstrip("/"))
    if path.startswith("//"):
        return text
    if scheme == "hdfs":
        return f"hdfs://{path}"
    raise ConfigError(
        f'{name} starts with "{scheme}:/". A URI has two slashes there, of which pathlib drops '
        'one, so give it as a string. For a folder of that name, put "./" first.'
    )


def _find_databricks_mount(name: str, path: str) -> str:
    is_volume = f"{path}/".startswith("/Volumes/")
    mount = "/Volumes" if is_volume else "/dbfs"
    if not Path(mount).is_dir():
        raise ConfigError(
            f"{name} is dbfs:{path}, which Cerebro reaches through Databricks' mount at {mount}, "
            "and this machine has none. Run on a cluster that has it, or give the bucket's own URI."
        )
    return path if is_volume else mount + path


def _parse_option(text: str) -> str | bool:
    return {"true": True, "false": False}.get(text.lower(), text)
