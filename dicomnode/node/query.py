"""C-FIND and C-MOVE in the Study Root, level by level, as every archive must answer them (PS3.4 C.4)."""

import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pydicom import Dataset
from pynetdicom import Association, build_context

from dicomnode.dicom.details import KINDS
from dicomnode.dicom.header import MANUFACTURER
from dicomnode.dicom.values import text
from dicomnode.dicom.writing import item
from dicomnode.node.config import Config
from dicomnode.node.network import Unavailable, associated
from dicomnode.node.sections import Remote

FIND, MOVE = "1.2.840.10008.5.1.4.1.2.2.1", "1.2.840.10008.5.1.4.1.2.2.2"
PENDING, UNKNOWN_DESTINATION = (0xFF00, 0xFF01), 0xA801
PATIENCE_SECONDS = 900  # an archive may have to recall a series from tape, and say nothing meanwhile


@dataclass(frozen=True)
class Listed:
    """A series in an archive."""

    study: str
    uid: str
    modality: str
    ours: bool
    instances: frozenset[str]


class Archive:
    def __init__(self, association: Association, node: str) -> None:
        self._association, self._node = association, node

    def studies_of(self, patient_id: str) -> list[str]:
        """To the archive, * and ? in an ID are wildcards, and case may not count. So each answer is checked."""
        encoding = {} if patient_id.isascii() else {"SpecificCharacterSet": "ISO_IR 192"}
        found = self._find("STUDY", PatientID=patient_id, StudyInstanceUID="", **encoding)
        theirs = (study for study in found if unicodedata.normalize("NFC", text(study, "PatientID")) == patient_id)
        return [text(study, "StudyInstanceUID") for study in theirs]

    def series_in(self, studies: Iterable[str]) -> Iterator[Listed]:
        """Those of the modalities that a case can use."""
        for study in sorted(set(studies) - {""}):
            for series in self._find(
                "SERIES", StudyInstanceUID=study, SeriesInstanceUID="", Modality="", Manufacturer=""
            ):
                uid, modality = text(series, "SeriesInstanceUID"), text(series, "Modality")
                if uid and modality in KINDS.values():
                    found = self._find("IMAGE", StudyInstanceUID=study, SeriesInstanceUID=uid, SOPInstanceUID="")
                    instances = frozenset(text(instance, "SOPInstanceUID") for instance in found) - {""}
                    yield Listed(study, uid, modality, text(series, "Manufacturer") == MANUFACTURER, instances)

    def move(self, series: Listed, instance: str | None = None) -> int:
        """To the node. Returns how many objects failed, as far as the archive says."""
        keys = item(QueryRetrieveLevel="SERIES", StudyInstanceUID=series.study, SeriesInstanceUID=series.uid)
        if instance:
            keys.QueryRetrieveLevel, keys.SOPInstanceUID = "IMAGE", instance
        for status, _ in self._open().send_c_move(keys, self._node, MOVE):
            if "Status" not in status:
                raise Unavailable("it broke the connection off")
            if status.Status == UNKNOWN_DESTINATION:
                raise Unavailable(f"it does not know where {self._node} is: add the node to its destinations")
        return int(status.get("NumberOfFailedSuboperations") or status.Status not in (0, 0xB000))

    def _find(self, level: str, **keys: str) -> list[Dataset]:
        answers = list(self._open().send_c_find(item(QueryRetrieveLevel=level, **keys), FIND))
        if (last := answers[-1][0].get("Status")) != 0:
            raise Unavailable("it broke the query off" if last is None else f"it answered a query with 0x{last:04X}")
        return [found for status, found in answers if status.Status in PENDING and found]

    def _open(self) -> Association:
        if not self._association.is_established:
            raise Unavailable("it broke the connection off")
        return self._association


@contextmanager
def archive(config: Config, source: Remote) -> Iterator[Archive]:
    with associated(config, source, [build_context(FIND), build_context(MOVE)], PATIENCE_SECONDS) as association:
        if association.rejected_contexts:
            raise Unavailable("it does not offer C-FIND and C-MOVE in the Study Root to this node")
        yield Archive(association, config.ae_title)
