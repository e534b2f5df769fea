"""Each frame of an enhanced CT, with the attributes that a classic slice would have (PS3.3 C.7.6.16)."""

from typing import Any

from pydicom import Dataset
from pydicom.tag import Tag

from dicomnode.dicom import limits
from dicomnode.dicom.limits import Unreadable
from dicomnode.dicom.pixels import frame_count
from dicomnode.dicom.values import items

# Of two that hold an attribute the later counts, as a frame's own does over the shared.
GROUPS = (
    "UnassignedSharedConvertedAttributesSequence",
    "UnassignedPerFrameConvertedAttributesSequence",
    "CTImageFrameTypeSequence",
    "CTXRayDetailsSequence",
    "FrameContentSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "PlaneOrientationSequence",
    "PlanePositionSequence",
    "RespiratorySynchronizationSequence",
)
ATTRIBUTES = (
    "AcquisitionDate",
    "AcquisitionTime",
    "FrameType",
    "ImageComments",
    "ImageOrientationPatient",
    "ImagePositionPatient",
    "ImageType",
    "InStackPositionNumber",
    "KVP",
    "NominalPercentageOfRespiratoryPhase",
    "PixelPaddingRangeLimit",
    "PixelPaddingValue",
    "PixelSpacing",
    "RescaleIntercept",
    "RescaleSlope",
    "RescaleType",
    "TemporalPositionIndex",
)
TAGS = frozenset(map(Tag, ATTRIBUTES))


def frames_in(dataset: Dataset) -> list[Dataset]:
    """In the order of the pixels. A classic slice is its own one frame."""
    limits.FRAMES.check(frame_count(dataset))
    own = list(items(dataset, "PerFrameFunctionalGroupsSequence"))
    if len(own or [dataset]) != frame_count(dataset):
        raise Unreadable(f"it has {frame_count(dataset)} frames, but functional groups for {len(own)}")
    if not own:
        return [dataset]
    shared = _gathered([dataset, *_groups(*items(dataset, "SharedFunctionalGroupsSequence"))])
    return [Dataset(shared | _gathered(_groups(frame))) for frame in own]


def _groups(*holders: Dataset) -> list[Dataset]:
    return [group for holder in holders for keyword in GROUPS for group in items(holder, keyword)]


def _gathered(groups: list[Dataset]) -> dict[Any, Any]:
    return {
        element.tag: element
        for group in groups
        for tag in TAGS.intersection(group.keys())
        if not (element := group[tag]).is_empty
    }
