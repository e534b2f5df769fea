"""C-STORE of files to one destination."""

from collections.abc import Generator, Sequence
from pathlib import Path

import pydicom
from pydicom.filereader import read_file_meta_info
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, SegmentationStorage
from pynetdicom.status import code_to_category

from dicomnode.node.config import Destination
from dicomnode.node.network import NO_DELAY, application_entity

OFFERED = ExplicitVRLittleEndian, ImplicitVRLittleEndian
CLASS_NOT_SUPPORTED = 0x0122
NOT_ACCEPTED = "it does not accept {.name}"
NO_SEGMENTATIONS = NOT_ACCEPTED.format(SegmentationStorage)


class Unavailable(Exception):
    """The destination may take the objects later."""


class Stalled(Unavailable):
    """It took the association but not the object at hand, so the object may be the cause."""


def send(paths: Sequence[Path], calling_ae_title: str, to: Destination) -> Generator[str, None, None]:
    """For each file in turn: nothing once it is stored, or else why the destination refuses it."""
    entity = application_entity(calling_ae_title)
    stored_as = [(meta.MediaStorageSOPClassUID, meta.TransferSyntaxUID) for meta in map(read_file_meta_info, paths)]
    for sop_class in {sop_class for sop_class, _ in stored_as}:
        entity.add_requested_context(sop_class, list(OFFERED))
    # In a context of its own: given a choice within one, most destinations take the uncompressed syntax.
    for sop_class, syntax in {(sop_class, syntax) for sop_class, syntax in stored_as if syntax.is_compressed}:
        entity.add_requested_context(sop_class, syntax)
    try:
        association = entity.associate(to.host, to.port, ae_title=to.ae_title, evt_handlers=[NO_DELAY])
    except OSError as error:
        raise Unavailable(f"{to.host} cannot be found ({error.strerror})") from error
    if not association.is_established and not association.rejected_contexts:
        what = "rejects the association: check the AE titles" if association.is_rejected else "does not answer"
        raise Unavailable(f"{to.host}:{to.port} {what}")
    try:
        for path, (sop_class, syntax) in zip(paths, stored_as, strict=True):
            accepted = {c.transfer_syntax[0] for c in association.accepted_contexts if c.abstract_syntax == sop_class}
            if syntax not in accepted and all(other.is_compressed for other in accepted):
                yield NOT_ACCEPTED.format(sop_class)
                continue
            dataset = pydicom.dcmread(path)
            if syntax.is_compressed and syntax not in accepted:
                dataset.decompress(generate_instance_uid=False)
            status = association.send_c_store(dataset).get("Status") if association.is_established else None
            if status is None:
                raise Stalled("it broke the connection off")
            if status >> 8 == 0xA7 or status in (0x0110, 0x0213):
                raise Stalled(f"it cannot store an object now (status 0x{status:04X})")
            if code_to_category(status) in ("Success", "Warning"):
                yield ""
            elif status == CLASS_NOT_SUPPORTED:
                yield NOT_ACCEPTED.format(sop_class)
            else:
                yield f"it answered status 0x{status:04X} to {sop_class.name}"
    finally:
        association.release()
