"""What a destination's status means. C-STORE and STOW-RS share the codes."""

from typing import NamedTuple

from pydicom.uid import UID, ComprehensiveSRStorage, EncapsulatedPDFStorage, SegmentationStorage
from pynetdicom.status import code_to_category

from dicomnode.node.network import Stalled

DUPLICATE, CLASS_NOT_SUPPORTED = 0x0111, 0x0122
NOT_ACCEPTED = "it does not accept {.name}"
OPTIONAL = SegmentationStorage, ComprehensiveSRStorage, EncapsulatedPDFStorage


class Answer(NamedTuple):
    refusal: str = ""  # why it will not store the object; empty if it has
    warning: str = ""

    @property
    def state(self) -> str:
        """Many planning systems have no use for a SEG or a report, and nothing is wrong with them."""
        if self.refusal in map(NOT_ACCEPTED.format, OPTIONAL):
            return "declined"
        return "refused" if self.refusal else "warned" if self.warning else "sent"

    @property
    def remark(self) -> str:
        return self.refusal or self.warning


def answer_to(sop_class: UID, status: int) -> Answer:
    if status >> 8 == 0xA7 or status in (0x0110, 0x0213):
        raise Stalled(f"it cannot store an object now (status 0x{status:04X})")
    if status == CLASS_NOT_SUPPORTED:
        return Answer(NOT_ACCEPTED.format(sop_class))
    if status == DUPLICATE:  # as after a crash between its answer and our note of it
        return Answer(warning="it had the object already")
    if code_to_category(status) == "Warning":
        return Answer(warning=f"it warned of status 0x{status:04X} for {sop_class.name}")
    return Answer(f"it answered status 0x{status:04X} to {sop_class.name}" if status else "")
