"""`cerebro serve`: start the REST API and the dashboard on a store."""

import logging
import os
import secrets
import socket
import sys
from argparse import Namespace
from pathlib import Path

from cerebro.checks import check_integer, require_extra
from cerebro.errors import ConfigError
from cerebro.server.admission import Admission
from cerebro.storage.open_store import OpenStore


def main(arguments: Namespace) -> None:
    with require_extra("server", "The server"):
        import uvicorn

        from cerebro.server.app import create_app
    given = os.environ.get("CEREBRO_TOKEN", "").strip()
    if not all(" " < letter <= "~" for letter in given):
        raise ConfigError("CEREBRO_TOKEN must be ASCII without spaces, to fit in a header.")
    token, store = given or secrets.token_urlsafe(24), OpenStore(arguments.store)
    uri = store.prefix_path if store.is_folder else arguments.store
    app = create_app(uri, Admission(Path.cwd(), arguments.root, arguments.allow), token)
    with (
        _listen(arguments.host, arguments.port) as listener,
        store.lock(f"{store.prefix_path}/server/lock") as holder,
    ):
        if holder:
            raise ConfigError(f"{store.prefix_path} already has a server, in {holder}.")
        # Without this, each reply on a kept connection waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        lines = [f"Serving {store.prefix_path} at {address}"]
        lines += [] if given else [f"Token: {token}", f"Dashboard: {address}#token={token}"]
        sys.stdout.write("\n".join(lines) + "\n")
        sys.stdout.flush()
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("cerebro").setLevel(logging.INFO)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, check_integer("--port", port, 0, 65535)), family=family)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error}. Give another --port or --host."
        ) from None
