"""What our associations have in common, in both directions."""

import socket

from pynetdicom import AE, _config, evt

LARGEST_PDU = 2**20


def application_entity(title: str) -> AE:
    _config.LOG_HANDLER_LEVEL = "none"  # its standard handlers log what the messages hold
    entity = AE(title)
    entity.maximum_pdu_size = LARGEST_PDU
    entity.maximum_associations = 32
    entity.connection_timeout = 10
    entity.acse_timeout = 30
    entity.dimse_timeout = entity.network_timeout = 120
    return entity


def _no_delay(event: evt.Event) -> None:
    """Without this, each small reply waits 40 ms for a delayed acknowledgement."""
    connection = event.assoc.dul.socket
    if connection and connection.socket:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


NO_DELAY = (evt.EVT_CONN_OPEN, _no_delay)
