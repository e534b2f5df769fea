"""Who may ask, and from where. Whatever is not listed as open needs a login."""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from fastapi import Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.concurrency import run_in_threadpool

from dicomnode.node import tokens
from dicomnode.pipelines.traces import LARGEST_BYTES

LOGIN_SECONDS, MOST_LOGINS = 12 * 3600, 1000
LARGEST_JSON = 2**16
OPEN = {"/login", "/api/login", "/favicon.ico", "/static/page.css", "/static/page.js"}
OWN_FILES_ONLY = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'"
NO_SCRIPT = "default-src 'none'; style-src 'unsafe-inline'; img-src 'self' data:"  # for the reports
HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Login:
    token: str
    proof: str  # that a request comes from one of our pages, since a browser adds the cookie to any
    ends: float


class Access:
    """A browser's login lives in memory, and its cookie never holds the token."""

    def __init__(self, folder: Path, port: int, url: str) -> None:
        self._folder, self._url, self._logins = folder, url, dict[str, Login]()
        self._cookie = f"dicomnode_{port}"  # a host's ports share its cookies

    def log_in(self, token: str, request: Request, response: Response) -> str | None:
        """Returns who it is, for the audit trail."""
        if (name := tokens.holder_of(self._folder, token)) is None:
            log.warning("A login with a wrong token was refused", extra={"event": "login_refused"})
            return None
        key = secrets.token_urlsafe(32)
        self._logins[key] = Login(token, secrets.token_urlsafe(32), time.time() + LOGIN_SECONDS)
        for oldest in [*self._logins][:-MOST_LOGINS]:
            self._logins.pop(oldest, None)
        secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        response.set_cookie(self._cookie, key, httponly=True, samesite="lax", secure=secure)
        return _party(name, request)

    def log_out(self, request: Request, response: Response) -> None:
        self._logins.pop(request.cookies.get(self._cookie, ""), None)
        response.delete_cookie(self._cookie)

    async def guard(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await run_in_threadpool(self._refusal, request) or await answer(request)
        policy = response.headers.get("Content-Security-Policy", OWN_FILES_ONLY)
        limits = "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
        response.headers.update(HEADERS | {"Content-Security-Policy": f"{policy}; {limits}"})
        return response

    def _refusal(self, request: Request) -> Response | None:
        headers, path, changes = request.headers, request.scope["path"], request.method not in ("GET", "HEAD")
        if self._is_foreign(request) and (changes or headers.get("sec-fetch-mode") != "navigate"):
            return _error(403, "The request came from another site.")
        if "transfer-encoding" in headers:
            return _error(411, "Give a Content-Length.")
        most = LARGEST_BYTES if path.endswith("/trace") else LARGEST_JSON
        if int(headers.get("content-length", 0)) > most:
            return _error(413, f"The limit is {f'{most >> 20} MiB' if most >> 20 else f'{most >> 10} KiB'}.")
        if path in OPEN:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        login = None if scheme.lower() == "bearer" else self._logins.get(request.cookies.get(self._cookie, ""))
        if scheme.lower() != "bearer":
            token = login.token if login and login.ends > time.time() else ""
        if (name := tokens.holder_of(self._folder, token)) is None:
            if changes or path.startswith(("/api/", "/openapi")):
                return _error(401, "Log in, or give the header Authorization: Bearer TOKEN.")
            return RedirectResponse(f"/login?next={quote(path, safe='')}", 303)
        proof = headers.get("x-csrf-token", "").encode()
        if login and changes and not secrets.compare_digest(proof, login.proof.encode()):
            return _error(403, "The request did not come from this node's page. Reload it.")
        request.state.name, request.state.by, request.state.proof = name, _party(name, request), login and login.proof
        return None

    def _is_foreign(self, request: Request) -> bool:
        """Browsers leave Sec-Fetch-Site out on plain HTTP beyond loopback. Origin then tells."""
        if site := request.headers.get("sec-fetch-site"):
            return site not in ("same-origin", "none")
        origin = request.headers.get("origin")
        return origin is not None and origin != self._url and urlsplit(origin).netloc != request.headers.get("host")


def _party(name: str, request: Request) -> str:
    return f"{name} (web, from {request.client.host if request.client else 'an unknown address'})"


def _error(status: int, words: str) -> Response:
    return JSONResponse({"detail": words}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
