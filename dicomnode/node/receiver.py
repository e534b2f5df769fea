"""The storage SCP. It answers success only once the file and its catalog row are on disk."""

import hashlib
import logging
import secrets
import threading
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from weakref import WeakKeyDictionary

from pydicom import Dataset
from pynetdicom import ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, Association, evt, register_uid
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from sqlalchemy.exc import SQLAlchemyError

from dicomnode.dicom import limits
from dicomnode.dicom.details import PRIVATE_CLASSES
from dicomnode.dicom.encoding import START_BYTES
from dicomnode.dicom.header import Header, read_header
from dicomnode.dicom.pixels import DECODERS, LOSSY
from dicomnode.dicom.writing import item
from dicomnode.errors import Refusal
from dicomnode.node.arrivals import Visit, catalogue, end_visit
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.network import NO_DELAY, application_entity
from dicomnode.pipelines.staging import PARTIAL, sync

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
CALLING_NOT_RECOGNISED, CALLED_NOT_RECOGNISED = 3, 7
STORED_CLASSES = *(str(context.abstract_syntax) for context in AllStoragePresentationContexts), *PRIVATE_CLASSES
# Of those that a sender offers in one context, the first here is taken: not one that loses or locks up its pixels.
SYNTAXES = sorted(ALL_TRANSFER_SYNTAXES, key=lambda syntax: (syntax not in DECODERS, syntax in LOSSY))

log = logging.getLogger(__name__)


class Receiver:
    def __init__(self, config: Config, catalog: Catalog) -> None:
        self._config, self._catalog, self._cataloguing = config, catalog, threading.Lock()
        self._entity = application_entity(config.ae_title)
        self._entity.add_supported_context(Verification)
        for sop_class, kind in PRIVATE_CLASSES.items():
            register_uid(sop_class, f"Varian{kind}Storage", StorageServiceClass)
        for sop_class in STORED_CLASSES:
            self._entity.add_supported_context(sop_class, SYNTAXES)
        self._dropped: WeakKeyDictionary[Association, int] = WeakKeyDictionary()  # bytes of the object that is coming
        self._visits: WeakKeyDictionary[Association, Visit] = WeakKeyDictionary()

    def start(self) -> int:
        """Returns the port."""
        address = str(self._config.host), self._config.port
        handlers = [NO_DELAY, (evt.EVT_REQUESTED, self._admit), (evt.EVT_C_STORE, self._store)]
        handlers += [(evt.EVT_RELEASED, self._released), (evt.EVT_PDU_RECV, self._bound)]
        try:
            server = self._entity.start_server(address, block=False, evt_handlers=handlers)  # type: ignore[arg-type]
        except OSError as error:
            raise Refusal(
                f"Cannot listen on {address[0]}:{address[1]}: {error.strerror}. Choose another port."
            ) from error
        assert server is not None
        return int(server.server_address[1])

    def stop(self) -> None:
        self._entity.shutdown()

    def _admit(self, event: evt.Event) -> None:
        config, requestor = self._config, event.assoc.requestor
        calling, called = _titles(event)
        peers = {(peer.ae_title, peer.address) for peer in config.peers}
        if peers and (calling, ip_address(requestor.address)) not in peers:
            cause, reason = "it is not among the peers", CALLING_NOT_RECOGNISED
        elif called not in {config.ae_title, *(route.called_ae_title for route in config.routes)}:
            cause, reason = f"it called {called!r}, and this is {config.ae_title!r}", CALLED_NOT_RECOGNISED
        else:
            return
        log.warning("Rejected %r at %s: %s", calling, requestor.address, cause)
        event.assoc.acse.send_reject(1, 1, reason)
        event.assoc.kill()

    def _bound(self, event: evt.Event) -> None:
        """pynetdicom gathers an object in memory. Of one past the limit only the start is kept, to say whose it is."""
        message = event.assoc.dimse.message
        gathered = message.data_set if message else None
        if gathered and gathered.tell() > (START_BYTES if event.assoc in self._dropped else limits.OBJECT.most):
            self._dropped[event.assoc] = self._dropped.get(event.assoc, 0) + gathered.tell() - START_BYTES
            gathered.truncate(gathered.seek(START_BYTES))

    def _store(self, event: evt.Event) -> int | Dataset:
        content = event.encoded_dataset()
        if (size := len(content) + self._dropped.pop(event.assoc, 0)) > limits.OBJECT.most:
            content = content[:START_BYTES]
        name = hashlib.sha256(content).hexdigest()  # nothing that a sender chooses becomes a path
        path = Path("objects", name[:2], f"{name}.dcm")
        header = read_header(content, path, size) or Header(str(path), name)
        calling, called = _titles(event)
        header = replace(header, calling_ae=calling, called_ae=called)
        if not header.uid:
            header = replace(header, uid=str(event.file_meta.MediaStorageSOPInstanceUID))
        try:
            _write_durably(self._catalog.folder, path, content)
            with self._cataloguing, self._catalog.transaction() as session:
                if event.assoc not in self._visits:
                    beside = [visit.id for other, visit in list(self._visits.items()) if other.is_established]
                    self._visits[event.assoc] = Visit(beside)
                catalogue(session, header, self._visits[event.assoc])
        except (OSError, SQLAlchemyError) as error:
            log.error("An object from %r could not be stored: %s", calling, error)
            return OUT_OF_RESOURCES
        if not header.damage:
            return SUCCESS
        log.warning("An object from %r was refused: %s", calling, header.damage)
        # Also past a limit: "out of resources" would have the sender try again.
        return item(Status=CANNOT_UNDERSTAND, ErrorComment=header.damage[:64])

    def _released(self, event: evt.Event) -> None:
        if visit := self._visits.pop(event.assoc, None):
            with self._cataloguing, self._catalog.transaction() as session:
                end_visit(session, visit)


def _titles(event: evt.Event) -> tuple[str, str]:
    request = event.assoc.requestor.primitive
    assert request is not None
    return request.calling_ae_title.strip(), request.called_ae_title.strip()


def _write_durably(folder: Path, path: Path, content: bytes) -> None:
    target, partial = folder / path, folder / "objects" / f".{secrets.token_hex(8)}{PARTIAL}"
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        sync(target.parent.parent)
        sync(folder)
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)
    sync(target.parent)
