"""What our associations have in common, and how one is opened."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pynetdicom import AE, Association, _config, evt
from pynetdicom.presentation import PresentationContext, build_context
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from dicomnode.node import tls
from dicomnode.node.config import Config
from dicomnode.node.sections import Remote

LARGEST_PDU = 2**20
TOLERATED_PDU = 16 * LARGEST_PDU  # from a sender that ignores what was negotiated
CONNECTING_SECONDS = 10


class Unavailable(Exception):
    """The other side may do it later."""


class Stalled(Unavailable):
    """It took the association but not the object at hand, so the object may be the cause."""


def application_entity(title: str, idle_seconds: float = 120) -> AE:
    _config.LOG_HANDLER_LEVEL = "none"  # its standard handlers log what the messages hold
    _config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
    entity = AE(title)
    entity.maximum_pdu_size = LARGEST_PDU
    entity.connection_timeout = CONNECTING_SECONDS
    entity.acse_timeout = min(30, idle_seconds)
    entity.dimse_timeout = entity.network_timeout = idle_seconds
    return entity


@contextmanager
def associated(
    config: Config, to: Remote, contexts: Sequence[PresentationContext], patience: float = 120, **options: Any
) -> Iterator[Association]:
    """One that is established, or in which every context was rejected."""
    entity, where = application_entity(config.ae_title, patience), to.where
    secure = tls.context(config.tls, as_server=False) if config.tls and config.secures(to) else None
    options |= {"evt_handlers": [PREPARED], "tls_args": secure and (secure, to.host)}
    try:
        association = entity.associate(to.host, to.port, list(contexts), to.ae_title, **options)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"{to.host} cannot be found") from error
    if association.is_rejected:
        busy = getattr(association.acceptor.primitive, "result", None) == 2
        why = " for now" if busy else f" from {config.ae_title}: check the AE titles and its list of peers"
        raise Unavailable(f"{where} rejects the association{why}")
    if not association.is_established and not association.rejected_contexts:
        if not secure:
            raise Unavailable(f"{where} does not answer")
        try:  # once more, because pynetdicom keeps the cause to itself
            with socket.create_connection((to.host, to.port), CONNECTING_SECONDS) as plain:
                secure.wrap_socket(plain, server_hostname=to.host).close()
        except ConnectionRefusedError as error:
            raise Unavailable(f"{where} does not answer") from error
        except OSError as error:
            raise Unavailable(f"{where} does not answer in TLS ({tls.why(error)})") from error
        raise Unavailable(f"{where} hangs up after the TLS handshake: it may not trust our certificate")
    # pynetdicom's own thread looks for requests without blocking. On a busy machine it can take a response instead,
    # which the caller then awaits in vain. No request comes on an association that we open.
    take = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: take(block) if block else (None, None)  # type: ignore[method-assign]
    try:
        yield association
    finally:
        association.release()


def echo(config: Config, to: Remote) -> None:
    with associated(config, to, [build_context(Verification)]) as association:
        if not association.is_established or association.send_c_echo().get("Status") != 0:
            raise Unavailable(f"{to.where} takes the association, but does not answer C-ECHO")


def _prepare(event: evt.Event) -> None:
    link = event.assoc.dul.socket
    if link and link.socket:
        link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits 40 ms
        link.socket.settimeout(event.assoc.network_timeout)  # pynetdicom waits for ever in the middle of a PDU
        link.recv = partial(_receive, link.socket)  # type: ignore[method-assign]


def _receive(connection: socket.socket, count: int) -> bytearray:
    """pynetdicom's own takes whatever length a PDU claims, 4 kB at a time."""
    if count > TOLERATED_PDU:
        raise OSError("a PDU is too long")
    content = bytearray()
    while len(content) < count and (more := connection.recv(min(count - len(content), LARGEST_PDU))):
        content += more
    return content


PREPARED = (evt.EVT_CONN_OPEN, _prepare)
