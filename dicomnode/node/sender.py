"""C-STORE of files to one destination."""

from collections.abc import Generator, Sequence
from pathlib import Path

import pydicom
from pydicom.filereader import read_file_meta_info
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom.status import code_to_category

from dicomnode.node.config import Destination
from dicomnode.node.network import NO_DELAY, application_entity


class Unavailable(Exception):
    """The destination may take the objects later."""


class Stalled(Unavailable):
    """It took the association but not the object at hand, so the object may be the cause."""


def send(paths: Sequence[Path], calling_ae_title: str, to: Destination) -> Generator[str, None, None]:
    """For each file in turn: nothing once it is stored, or else why the destination refuses it."""
    entity = application_entity(calling_ae_title)
    for sop_class in {read_file_meta_info(path).MediaStorageSOPClassUID for path in paths}:
        entity.add_requested_context(sop_class, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
    try:
        association = entity.associate(to.host, to.port, ae_title=to.ae_title, evt_handlers=[NO_DELAY])
    except OSError as error:
        raise Unavailable(f"{to.host} cannot be found ({error.strerror})") from error
    if not association.is_established and not association.rejected_contexts:
        what = "rejects the association: check the AE titles" if association.is_rejected else "does not answer"
        raise Unavailable(f"{to.host}:{to.port} {what}")
    try:
        accepted = {context.abstract_syntax for context in association.accepted_contexts}
        for path in paths:
            dataset = pydicom.dcmread(path)
            if dataset.SOPClassUID not in accepted:
                yield f"it does not accept {dataset.SOPClassUID.name}"
                continue
            status = association.send_c_store(dataset).get("Status") if association.is_established else None
            if status is None:
                raise Stalled("it broke the connection off")
            if status >> 8 == 0xA7 or status in (0x0110, 0x0213):
                raise Stalled(f"it cannot store an object now (status 0x{status:04X})")
            stored = code_to_category(status) in ("Success", "Warning")
            yield "" if stored else f"it answered status 0x{status:04X} to {dataset.SOPClassUID.name}"
    finally:
        association.release()
