"""Storage Commitment as provider (PS3.4 J): an object is committed if its file is here and still has its checksum."""

import logging
import time
from collections import defaultdict
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import build_context, build_role, evt
from pynetdicom.dimse_messages import N_EVENT_REPORT_RSP
from pynetdicom.dimse_primitives import N_EVENT_REPORT
from pynetdicom.dsutils import encode
from pynetdicom.status import code_to_category
from sqlalchemy import delete, select

from dicomnode.dicom.values import items, referenced, text
from dicomnode.dicom.writing import item
from dicomnode.node import audit
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.listener import address_of, titles
from dicomnode.node.loops import Backoff
from dicomnode.node.network import Unavailable, associated
from dicomnode.node.sections import Remote
from dicomnode.node.tables import Commitment, Instance
from dicomnode.pipelines.staging import checksum

PUSH_MODEL, WELL_KNOWN_INSTANCE = "1.2.840.10008.1.20.1", "1.2.840.10008.1.20.1.1"
PROCESSING_FAILURE, NO_SUCH_INSTANCE, INVALID_ARGUMENT, CLASS_CONFLICT = 0x0110, 0x0112, 0x0115, 0x0119
NO_SUCH_ACTION, RESOURCE_LIMITATION = 0x0123, 0x0213
MOST_OBJECTS = 100_000
AFTER_THE_RESPONSE_SECONDS, GIVEN_UP_SECONDS = 0.5, 24 * 3600

log = logging.getLogger(__name__)


class Commitments:
    """A peer with a `port` is called back there. Any other is told on the association that asked."""

    def __init__(self, config: Config, catalog: Catalog) -> None:
        self._config, self._catalog = config, catalog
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
        known = {"address": address_of(event), "called": called, "objects": objects, "asked_at": time.time()}
        request = Commitment(transaction=transaction, ae_title=calling, **known)
        if self._callback(request):
            with self._catalog.transaction() as session:
                session.merge(request)
        else:
            self._report_after_the_response(event, request)
        return 0, None

    def call_back(self) -> None:
        due = select(Commitment).where(Commitment.asked_at < time.time() - AFTER_THE_RESPONSE_SECONDS)
        with self._catalog.transaction() as session:
            requests = session.scalars(due.order_by(Commitment.asked_at)).all()
        for request in requests:
            pause = self._pauses.setdefault(request.ae_title, Backoff())
            if not pause.is_over:
                continue
            try:
                self._close(request, self._call(request))
                pause.reset()
            except Unavailable as cause:
                log.warning("Cannot report a commitment to %s: %s", request.ae_title, cause)
                pause.lengthen()
                if time.time() > request.asked_at + GIVEN_UP_SECONDS:
                    self._close(request, None)

    def _callback(self, request: Commitment) -> Remote | None:
        for peer in self._config.peers:
            if peer.ae_title == request.ae_title and peer.is_at(request.address) and peer.port:
                return Remote(ae_title=peer.ae_title, host=request.address, port=peer.port, tls=peer.tls)
        return None

    def _call(self, request: Commitment) -> Dataset:
        if (to := self._callback(request)) is None:
            raise Unavailable("it no longer has a port among the peers")
        report, status = self._report(request), Dataset()
        as_called, role = (
            self._config.model_copy(update={"ae_title": request.called}),
            build_role(PUSH_MODEL, scp_role=True),
        )
        with associated(as_called, to, [build_context(PUSH_MODEL)], ext_neg=[role]) as association:
            if association.is_established:
                status, _ = association.send_n_event_report(
                    report, _event_type(report), PUSH_MODEL, WELL_KNOWN_INSTANCE
                )
        if "Status" not in status or code_to_category(status.Status) not in ("Success", "Warning"):
            raise Unavailable("it does not take the report")
        return report

    def _report_after_the_response(self, event: evt.Event, request: Commitment) -> None:
        """pynetdicom's way to send it waits for the next message, which may be a C-STORE. So this one does not wait."""
        association, respond = event.assoc, event.assoc.dimse.send_msg
        report, syntax = self._report(request), event.context.transfer_syntax
        message = N_EVENT_REPORT()
        message.MessageID, message.EventTypeID = event.message_id, _event_type(report)
        message.AffectedSOPClassUID, message.AffectedSOPInstanceUID = UID(PUSH_MODEL), UID(WELL_KNOWN_INSTANCE)
        encoding = syntax.is_implicit_VR, syntax.is_little_endian, syntax.is_deflated
        message.EventInformation = BytesIO(encode(report, *encoding) or b"")

        def respond_and_report(response: Any, context_id: int) -> None:
            del association.dimse.send_msg
            respond(response, context_id)
            respond(message, context_id)

        def warn(_: evt.Event) -> None:
            log.warning("%s left without taking a commitment's report. Give it a `port` in [[peers]]", request.ae_title)

        def heard(answer: Any) -> None:
            if isinstance(answer.message, N_EVENT_REPORT_RSP):
                association.unbind(evt.EVT_CONN_CLOSE, warn)

        association.dimse.send_msg = respond_and_report  # type: ignore[method-assign,assignment]
        association.bind(evt.EVT_CONN_CLOSE, warn)
        association.bind(evt.EVT_DIMSE_RECV, heard)
        self._close(request, report)

    def _report(self, request: Commitment) -> Dataset:
        lists = defaultdict(list)
        for sop_class, uid in request.objects:
            entry = item(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=uid)
            if reason := self._failure(sop_class, uid):
                entry.FailureReason = reason
            lists["FailedSOPSequence" if reason else "ReferencedSOPSequence"].append(entry)
        return item(TransactionUID=request.transaction, **lists)

    def _close(self, request: Commitment, report: Dataset | None) -> None:
        outcome: dict[str, object] = {"transaction": request.transaction, "reported": report is not None}
        if report is not None:
            outcome["committed"] = len(report.get("ReferencedSOPSequence", ()))
            outcome["failed"] = referenced(report, "FailedSOPSequence")
        this = {name: getattr(request, name) for name in ("transaction", "ae_title", "asked_at")}
        with self._catalog.transaction() as session:
            session.execute(delete(Commitment).filter_by(**this))
            audit.record(session, "commitment", f"{request.ae_title}@{request.address}", None, **outcome)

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


def _event_type(report: Dataset) -> int:
    return 2 if "FailedSOPSequence" in report else 1


def _is_intact(path: Path) -> bool:
    with suppress(OSError):
        return checksum(path) == path.stem
    return False
