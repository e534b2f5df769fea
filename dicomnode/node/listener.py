"""The node's ports, and who is let in."""

from __future__ import annotations

import logging
import socket
import ssl
import sys
import threading
import time
from collections.abc import Sequence
from functools import lru_cache, partial
from ipaddress import ip_address
from socketserver import TCPServer
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from pynetdicom import AE, Association, evt
from pynetdicom.presentation import PresentationContext
from pynetdicom.transport import ThreadedAssociationServer
from sqlalchemy.exc import SQLAlchemyError

from dicomnode.errors import Refusal
from dicomnode.node import audit, metrics, tls
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.logs import cause_of
from dicomnode.node.network import CONNECTING_SECONDS, PREPARED

# Result, source and reason of an A-ASSOCIATE-RJ (PS3.8 9.3.4).
REJECTIONS = {"peer": (1, 1, 3), "called_ae_title": (1, 1, 7), "tls": (1, 1, 1), "busy": (2, 3, 2)}
STRANGERS_AT_ONCE = 8  # connections from other addresses than the peers', which stay only to be told no

log = logging.getLogger(__name__)


class Listener:
    def __init__(self, config: Config, catalog: Catalog, entity: AE, handlers: Sequence[Any]) -> None:
        self._config, self._catalog, self._entity, self._handlers = config, catalog, entity, handlers
        entity.maximum_associations = sys.maxsize  # its own count would include strangers
        self._servers: list[_Server] = []
        self._counting = threading.Lock()
        self._admitted: WeakSet[Association] = WeakSet()
        self._connections: WeakKeyDictionary[socket.socket, bool] = WeakKeyDictionary()  # whether a peer's
        self._told: dict[tuple[str, str], int] = {}

    def start(self) -> int:
        """Returns the port."""
        config = self._config
        self._listen(config.port, tls.context(config.tls, as_server=True) if config.tls else None)
        if config.tls and config.tls.plain_port:
            self._listen(config.tls.plain_port, None)
        return int(self._servers[0].server_address[1])

    def stop(self) -> None:
        for server in self._servers:
            TCPServer.shutdown(server)
            server.server_close()
        self._entity.shutdown()

    def _listen(self, port: int, secure: ssl.SSLContext | None) -> None:
        host, contexts = str(self._config.host), _Shared(self._entity.supported_contexts)
        handlers: list[Any] = [PREPARED, (evt.EVT_REQUESTED, partial(self._admit, secure is not None)), *self._handlers]
        try:
            server = self._entity.make_server((host, port), None, contexts, None, handlers, _Server)
        except OSError as error:
            raise Refusal(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another port.") from error
        assert isinstance(server, _Server)
        server.listener, server.secure = self, secure
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self._servers.append(server)

    def has_room_for(self, connection: socket.socket, address: str) -> bool:
        config = self._config
        known = not config.peers or any(peer.is_at(address) for peer in config.peers)
        with self._counting:
            others = sum(other.fileno() >= 0 and of_peer == known for other, of_peer in self._connections.items())
            self._connections[connection] = known
        if others < (2 * config.max_associations if known else 0) + STRANGERS_AT_ONCE:
            return True
        self._turn_away("busy" if known else "peer", "", address, "too many connections are open")
        return False

    def secured(self, plain: socket.socket, address: str, context: ssl.SSLContext) -> socket.socket | None:
        connection = context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
        with self._counting:
            self._connections[connection] = self._connections[plain]
        try:
            connection.settimeout(CONNECTING_SECONDS)
            connection.do_handshake()
        except OSError as error:
            connection.close()
            self._turn_away("tls", "", address, f"the TLS handshake failed ({tls.why(error)})")
            return None
        return connection

    def _admit(self, secure: bool, event: evt.Event) -> None:
        reason, cause = "peer", "its request is malformed"
        try:
            reason, cause = self._objection(event, secure)
        finally:  # pynetdicom goes on to accept after a handler's error
            if reason:
                event.assoc.acse.send_reject(*REJECTIONS[reason])
                self._turn_away(reason, titles(event)[0], address_of(event), cause)
                event.assoc.kill()

    def _objection(self, event: evt.Event, secure: bool) -> tuple[str, str]:
        config, (calling, called) = self._config, titles(event)
        peers = [peer for peer in config.peers if peer.ae_title == calling and peer.is_at(address_of(event))]
        if config.peers and not peers:
            return "peer", "it is not among the peers"
        if config.tls and not secure and all(map(config.secures, peers)):
            return "tls", "it must use TLS"
        if called not in config.titles:
            return "called_ae_title", f"it called {called!r}, and this is {config.ae_title!r}"
        with self._counting:
            others = sum(a.is_alive() and not (a.is_released or a.is_aborted) for a in self._admitted)
            if others >= config.max_associations:
                return "busy", f"{others} associations are open, which is max_associations"
            self._admitted.add(event.assoc)
        return "", ""

    def _turn_away(self, reason: str, calling: str, address: str, cause: str) -> None:
        """Told once a minute for each address and reason, so that a stranger cannot fill the disk."""
        metrics.REJECTED.labels(reason).inc()
        minute, kind = int(time.time() // 60), (address, cause if reason == "tls" else reason)
        with self._counting:
            if self._told.get(kind) == minute:
                return
            self._told = {key: at for key, at in self._told.items() if at == minute} | {kind: minute}
        fields = {"event": "rejected", "peer": calling, "address": address, "reason": reason}
        log.warning("Rejected %s at %s: %s", repr(calling) if calling else "a caller", address, cause, extra=fields)
        try:
            with self._catalog.transaction() as session:
                audit.record(session, "rejected", f"{calling}@{address}", cause=cause)
        except SQLAlchemyError as error:
            log.error("A rejection could not be audited: %s", cause_of(error))


class _Server(ThreadedAssociationServer):
    """It shakes hands in each connection's own thread. In pynetdicom's, one silent client blocks all others."""

    request_queue_size, daemon_threads = 128, True
    listener: Listener
    secure: ssl.SSLContext | None

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.listener.has_room_for(request, _unmapped(client_address[0]))

    def finish_request(self, request: Any, client_address: Any) -> None:
        if self.secure:
            request = self.listener.secured(request, _unmapped(client_address[0]), self.secure)
        if request:
            super().finish_request(request, client_address)


class _Shared(list[PresentationContext]):
    """pynetdicom copies the supported contexts for each association, which is slow. Nothing changes ours."""

    def __deepcopy__(self, memo: object) -> list[PresentationContext]:
        return list(self)


def titles(event: evt.Event) -> tuple[str, str]:
    """The calling and the called AE title."""
    request = event.assoc.requestor.primitive
    assert request is not None
    return request.calling_ae_title.strip(), request.called_ae_title.strip()


def address_of(event: evt.Event) -> str:
    return _unmapped(event.assoc.requestor.address)


@lru_cache
def _unmapped(address: str) -> str:
    """A socket on :: shows an IPv4 caller as ::ffff:a.b.c.d."""
    return str(getattr(ip_address(address), "ipv4_mapped", None) or address)
