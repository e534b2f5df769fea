"""An HTTP server in a thread of the node."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv6Address
from typing import Any

import uvicorn
from fastapi import FastAPI

from dicomnode.errors import Refusal


def listen(host: IPv4Address | IPv6Address, port: int, key: str) -> socket.socket:
    """`key` is the port's in the configuration."""
    try:
        return socket.create_server((str(host), port), family=socket.AF_INET6 if host.version == 6 else socket.AF_INET)
    except OSError as error:
        raise Refusal(
            f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}. Choose another {key}."
        ) from error


@contextmanager
def serving(app: FastAPI, listening: socket.socket, **options: Any) -> Iterator[None]:
    """Requests are not logged: a search can name a patient."""
    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=1, **quiet, **options))
    thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)
