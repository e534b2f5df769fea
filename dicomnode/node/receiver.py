"""The storage SCP. It answers success only once the file and its catalog row are on disk."""

import errno
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from pydicom import Dataset
from pynetdicom import ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, Association, evt, register_uid
from pynetdicom.pdu_primitives import A_RELEASE
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from sqlalchemy.exc import SQLAlchemyError

from dicomnode.dicom import limits
from dicomnode.dicom.details import PRIVATE_CLASSES
from dicomnode.dicom.encoding import START_BYTES
from dicomnode.dicom.header import Header, read_header
from dicomnode.dicom.pixels import DECODERS, LOSSY
from dicomnode.dicom.writing import item
from dicomnode.node import audit, metrics
from dicomnode.node.arrivals import Visit, catalogue, end_visit
from dicomnode.node.catalog import Catalog
from dicomnode.node.commitment import PUSH_MODEL, Commitments
from dicomnode.node.config import Config
from dicomnode.node.listener import Listener, address_of, titles
from dicomnode.node.logs import cause_of
from dicomnode.node.network import application_entity
from dicomnode.node.objects import Arriving, arriving, make_folders
from dicomnode.node.waking import WAKING

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
STORED_CLASSES = *(str(context.abstract_syntax) for context in AllStoragePresentationContexts), *PRIVATE_CLASSES
# Of those that a sender offers in one context, the first here is taken: not one that loses or locks up its pixels.
SYNTAXES = sorted(ALL_TRANSFER_SYNTAXES, key=lambda syntax: (syntax not in DECODERS, syntax in LOSSY))

log = logging.getLogger(__name__)


class Receiver:
    def __init__(self, config: Config, catalog: Catalog) -> None:
        self._config, self._catalog, self.commitments = config, catalog, Commitments(config, catalog)
        self._limit = limits.OBJECT
        if (most := config.max_object_mb << 20) < limits.OBJECT.most:
            self._limit = limits.Limit(most, limits.OBJECT.of, "Raise max_object_mb, and resend it.")
        entity = application_entity(config.ae_title, config.idle_seconds)
        entity.add_supported_context(Verification)
        entity.add_supported_context(PUSH_MODEL)
        for sop_class, kind in PRIVATE_CLASSES.items():
            register_uid(sop_class, f"Varian{kind}Storage", StorageServiceClass)
        for sop_class in STORED_CLASSES:
            entity.add_supported_context(sop_class, SYNTAXES)
        handlers = [
            WAKING,
            (evt.EVT_PDU_RECV, self._bound),
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_N_ACTION, self.commitments.request),
            (evt.EVT_ACSE_RECV, self._releasing),
        ]
        self.listener = Listener(config, catalog, entity, handlers)
        self._dropped: WeakKeyDictionary[Association, int] = WeakKeyDictionary()  # bytes of the object that is coming
        self._helpers = ThreadPoolExecutor(2 * config.max_associations)
        with suppress(OSError):  # a full disk must not keep the node from starting
            make_folders(catalog.folder)
        self._visits: WeakKeyDictionary[Association, Visit] = WeakKeyDictionary()

    def _bound(self, event: evt.Event) -> None:
        """pynetdicom gathers an object in memory. Of one past the limit only the start is kept, to say whose it is."""
        message = event.assoc.dimse.message
        gathered = message.data_set if message else None
        if gathered and gathered.tell() > (START_BYTES if event.assoc in self._dropped else self._limit.most):
            self._dropped[event.assoc] = self._dropped.get(event.assoc, 0) + gathered.tell() - START_BYTES
            gathered.truncate(gathered.seek(START_BYTES))

    def _store(self, event: evt.Event) -> int | Dataset:
        content = event.encoded_dataset()
        if (size := len(content) + self._dropped.pop(event.assoc, 0)) > self._limit.most:
            content = content[:START_BYTES]
        calling, _ = titles(event)
        try:
            if not self._catalog.is_mounted:
                raise OSError(errno.ENOENT, "the node's data folder is gone")
            if self._catalog.free_gb - len(content) / 1e9 < self._config.min_free_gb:
                raise OSError(errno.ENOSPC, "the node's disk is nearly full")
            with arriving(self._catalog.folder, content, self._helpers) as file:
                header = self._header(event, content, size, file.path)
                self._keep(event, header, file)
        except (OSError, SQLAlchemyError) as error:
            return _refuse(calling, "unstored", OUT_OF_RESOURCES, cause_of(error))
        if header.damage:  # also past a limit: "out of resources" would have the sender try again
            return _refuse(calling, "unreadable", CANNOT_UNDERSTAND, header.damage)
        metrics.RECEIVED.labels("stored").inc()
        return SUCCESS

    def _header(self, event: evt.Event, content: bytes, size: int, path: Path) -> Header:
        header = read_header(content, path, size, self._limit) or Header(str(path), path.stem)
        calling, called = titles(event)
        uid = header.uid or str(event.file_meta.MediaStorageSOPInstanceUID)
        return replace(header, uid=uid, calling_ae=calling, called_ae=called)

    def _keep(self, event: evt.Event, header: Header, file: Arriving) -> None:
        file.wait()
        # Under the lock, since retention may be deleting an earlier copy.
        with self._catalog.storing, self._catalog.transaction() as session:
            named = file.settle()
            if event.assoc not in self._visits:
                beside = [visit.id for other, visit in list(self._visits.items()) if other.is_established]
                self._visits[event.assoc] = Visit(beside)
            catalogue(session, header, self._visits[event.assoc])
            about = {"called": header.called_ae, "kind": header.kind_name, "uid": header.uid, "sha256": file.path.stem}
            party = f"{header.calling_ae}@{address_of(event)}"
            audit.record(session, "received", party, header.patient_id, **about, remark=header.damage)
            named.result()

    def _releasing(self, event: evt.Event) -> None:
        """Before the release is answered, so that no crash can hide an orderly end that the sender has seen."""
        is_release = isinstance(event.primitive, A_RELEASE)  # type: ignore[attr-defined]
        if is_release and (visit := self._visits.pop(event.assoc, None)):
            with self._catalog.storing, self._catalog.transaction() as session:
                end_visit(session, visit)


def _refuse(calling: str, outcome: str, status: int, cause: str) -> Dataset:
    metrics.RECEIVED.labels(outcome).inc()
    log.warning("An object from %r was refused: %s", calling, cause, extra={"event": outcome, "peer": calling})
    return item(Status=status, ErrorComment=cause[:64])
