"""Storage Commitment as provider (PS3.4 J): an object is committed if its file is here and still has its checksum."""

import hashlib
import logging
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from pydicom import Dataset
from pynetdicom import Association, build_context, build_role, evt
from pynetdicom.status import code_to_category
from sqlalchemy import delete, select

from dicomnode.dicom.values import items, text
from dicomnode.dicom.writing import item
from dicomnode.node import audit
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.listener import address_of, titles
from dicomnode.node.loops import Backoff
from dicomnode.node.network import Unavailable, associated
from dicomnode.node.sections import Remote
from dicomnode.node.tables import Commitment, Instance

PUSH_MODEL, WELL_KNOWN_INSTANCE = "1.2.840.10008.1.20.1", "1.2.840.10008.1.20.1.1"
PROCESSING_FAILURE, NO_SUCH_INSTANCE, INVALID_ARGUMENT, CLASS_CONFLICT = 0x0110, 0x0112, 0x0115, 0x0119
NO_SUCH_ACTION, RESOURCE_LIMITATION = 0x0123, 0x0213
MOST_OBJECTS = 100_000
AFTER_THE_RESPONSE_SECONDS, GIVEN_UP_SECONDS = 0.5, 24 * 3600

log = logging.getLogger(__name__)


class Commitments:
    def __init__(self, config: Config, catalog: Catalog) -> None:
        self._config, self._catalog = config, catalog
        self._asked_on: WeakValueDictionary[tuple[str, str], Association] = WeakValueDictionary()
        self._pauses: dict[str, Backoff] = {}

    def request(self, event: evt.Event) -> tuple[int, None]:
        """The handler of N-ACTION."""
        if event.action_type != 1:
            return NO_SUCH_ACTION, None
        asked, (calling, called) = event.action_information, titles(event)
        objects = [
            [text(entry, "ReferencedSOPClassUID"), text(entry, "ReferencedSOPInstanceUID")]
            for entry in items(asked, "ReferencedSOPSequence")
        ]
        if not (transaction := text(asked, "TransactionUID")) or not objects or len(transaction) > 64:
            return INVALID_ARGUMENT, None
        if len(objects) > MOST_OBJECTS:
            return RESOURCE_LIMITATION, None
        self._asked_on[calling, transaction] = event.assoc
        known = {"address": address_of(event), "called": called, "objects": objects, "asked_at": time.time()}
        with self._catalog.transaction() as session:
            session.merge(Commitment(transaction=transaction, ae_title=calling, **known))
        return 0, None

    def report(self) -> None:
        due = select(Commitment).where(Commitment.asked_at < time.time() - AFTER_THE_RESPONSE_SECONDS)
        with self._catalog.transaction() as session:
            requests = session.scalars(due.order_by(Commitment.asked_at)).all()
        for request in requests:
            pause = self._pauses.setdefault(request.ae_title, Backoff())
            if not pause.is_over:
                continue
            try:
                outcome = self._answer(request)
                pause.reset()
            except Unavailable as cause:
                log.warning("Cannot report a commitment to %s: %s", request.ae_title, cause)
                pause.lengthen()
                if time.time() < request.asked_at + GIVEN_UP_SECONDS:
                    continue
                outcome = {"unanswered": str(cause)}
            this = {name: getattr(request, name) for name in ("transaction", "ae_title", "asked_at")}
            with self._catalog.transaction() as session:
                session.execute(delete(Commitment).filter_by(**this))
                party = f"{request.ae_title}@{request.address}"
                audit.record(session, "commitment", party, None, transaction=request.transaction, **outcome)

    def _answer(self, request: Commitment) -> dict[str, object]:
        """At the peer's `port` or, if it has none, on the association that asked."""
        config, title = self._config, request.ae_title
        for peer in config.peers:
            if peer.ae_title == title and peer.is_at(request.address) and peer.port:
                to = Remote(ae_title=title, host=request.address, port=peer.port, tls=peer.tls)
                as_called = config.model_copy(update={"ae_title": request.called})
                role = build_role(PUSH_MODEL, scp_role=True)
                with associated(as_called, to, [build_context(PUSH_MODEL)], ext_neg=[role]) as association:
                    return self._notify(association, request)
        if (asking := self._asked_on.get((title, request.transaction))) and asking.is_established:
            with suppress(Unavailable):
                return self._notify(asking, request)
        log.warning("%s left before its commitment was reported. Give it a `port` among the [[peers]]", title)
        return {"unanswered": "it left, and has no port"}

    def _notify(self, association: Association, request: Commitment) -> dict[str, object]:
        committed: list[Dataset] = []
        failed: list[Dataset] = []
        for sop_class, uid in request.objects:
            entry = item(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=uid)
            if reason := self._failure(sop_class, uid):
                entry.FailureReason = reason
            (failed if reason else committed).append(entry)
        lists = {"ReferencedSOPSequence": committed, "FailedSOPSequence": failed}
        report = item(TransactionUID=request.transaction, **{name: found for name, found in lists.items() if found})
        status = Dataset()
        with suppress(RuntimeError, ValueError):  # the association has ended, or has no context for it
            status, _ = association.send_n_event_report(report, 2 if failed else 1, PUSH_MODEL, WELL_KNOWN_INSTANCE)
        if "Status" not in status or code_to_category(status.Status) not in ("Success", "Warning"):
            raise Unavailable("it does not take the report")
        return {"committed": len(committed), "failed": [entry.ReferencedSOPInstanceUID for entry in failed]}

    def _failure(self, sop_class: str, uid: str) -> int:
        with self._catalog.transaction() as session:
            versions = [
                row.header_in(self._catalog.folder) for row in session.scalars(select(Instance).filter_by(uid=uid))
            ]
        whole = [header for header in versions if not header.damage]
        if not versions:
            return NO_SUCH_INSTANCE
        if whole and all(header.sop_class != sop_class for header in whole):
            return CLASS_CONFLICT
        return 0 if whole and all(_is_intact(Path(header.path)) for header in whole) else PROCESSING_FAILURE


def _is_intact(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == path.stem
    return False
