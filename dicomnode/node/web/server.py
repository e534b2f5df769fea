"""The web page's server, in a thread of the node."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from dicomnode import __version__
from dicomnode.errors import Refusal
from dicomnode.node import tokens
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.http import listen, serving
from dicomnode.node.logs import cause_of
from dicomnode.node.loops import Loops
from dicomnode.node.sections import WEB_PORT, Web
from dicomnode.node.web import api, pages
from dicomnode.node.web.access import Access
from dicomnode.node.web.board import Board
from dicomnode.pipelines.result import NOTICE

log = logging.getLogger(__name__)


@contextmanager
def served(config: Config, catalog: Catalog, loops: Loops) -> Iterator[str]:
    """Yields the address at which people reach it."""
    web, board = config.web, Board(config, catalog, loops)
    tokens.make_the_first(catalog.folder)
    listening = _listen(web)
    port = listening.getsockname()[1]
    host = socket.gethostname() if web.host.is_unspecified else f"[{web.host}]" if web.host.version == 6 else web.host
    url = str(web.url).rstrip("/") if web.url else f"http{'s' * bool(web.certificate)}://{host}:{port}"
    secure: dict[str, Any] = {"ssl_certfile": web.certificate, "ssl_keyfile": web.key}
    with serving(_application(board, Access(catalog.folder, port, url)), listening, limit_concurrency=256, **secure):
        loops.start("freeing the viewer's images", board.slicer.forget_if_idle, 60)
        log.info("The web page is at %s. `dicomnode token` prints its login", url, extra={"event": "web", "url": url})
        yield url


def _listen(web: Web) -> socket.socket:
    """A second node on one machine must start without being told of a page."""
    if web.port is None:
        with suppress(Refusal):
            return listen(web.host, WEB_PORT, "web.port")
    return listen(web.host, web.port or 0, "web.port")


def _application(board: Board, access: Access) -> FastAPI:
    app = FastAPI(title="dicomnode", version=__version__, description=NOTICE, docs_url=None, redoc_url=None)
    app.state.board, app.state.access = board, access
    app.middleware("http")(access.guard)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for router in (api.open_router, api.router, pages.router):
        app.include_router(router)
    for kind in (Refusal, HTTPException, RequestValidationError, OperationalError, OSError):
        app.add_exception_handler(kind, _explained)
    return app


def _explained(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, words = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, words = 422, " ".join(f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors()[:5])
    elif isinstance(error, Refusal):
        status, words = 409, str(error)
    else:
        status, words = 503, f"The catalog or the data folder cannot be used: {cause_of(error)}."
    if request.url.path.startswith("/api/"):
        return JSONResponse({"detail": words}, status)
    return pages.page(request, "error", status, words=words)
