"""Segmentation Storage, for each structure's probability map on a CBCT."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels.encoders import RLELosslessEncoder

from dicomnode import __version__
from dicomnode.dicom.ct import grid_of, image_plane, layout_of
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import MANUFACTURER
from dicomnode.dicom.rtstruct import unique_names
from dicomnode.dicom.series import Series
from dicomnode.dicom.writing import (
    NO_PATIENT,
    PLACEHOLDERS,
    add_instance_references,
    decimals,
    derived_uid,
    fit_character_set,
    item,
    new_object,
    reference,
    take_over,
)
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume

CERTAIN = 255  # the stored value of a probability of 1
SLICES = 16  # that are resampled at once
STAND_IN = "1.2."  # with its index, the UID of a slice while highdicom has it: frames share their real one
ANATOMY = "91723000", "SCT", "Anatomical Structure"
TARGET = "130041", "DCM", "RT Target"
CALCULATION = "130042", "DCM", "RT Dose Calculation Structure"
# The category and the type of a segment, by RTROIInterpretedType.
PROPERTIES = {
    "GTV": (TARGET, ("228791009", "SCT", "GTV")),
    "CTV": (TARGET, ("228792002", "SCT", "CTV")),
    "ITV": (TARGET, ("130056", "DCM", "ITV")),
    "PTV": (TARGET, ("228793007", "SCT", "PTV")),
    "TREATED_VOLUME": (TARGET, ("130059", "DCM", "Treated Volume")),
    "IRRAD_VOLUME": (TARGET, ("228790005", "SCT", "Irradiated Volume")),
    "AVOIDANCE": (CALCULATION, ("130058", "DCM", "Avoidance Volume")),
    "OAR": (CALCULATION, ("130060", "DCM", "Organ At Risk")),
    "EXTERNAL": (("130047", "DCM", "External Body Model"), ("130067", "DCM", "Patient Anatomy Model")),
    "ORGAN": (ANATOMY, ("91772007", "SCT", "Organ")),
    "CAVITY": (ANATOMY, ("91806002", "SCT", "Body cavity")),
}
TISSUE = "85756007", "SCT", "Tissue"


def write_probabilities(
    maps: Iterable[tuple[Structure, Volume]], series: Series, key: str, label: str, series_number: int
) -> Dataset:
    """A fractional segmentation with the series' geometry, pixel for pixel, in RLE Lossless.

    Each map lies on some of the series' slices, and is 0 beyond its own grid.
    """
    structures, frames = [], []
    for structure, probability in maps:
        structures.append(structure)
        frames.append(dict(_encoded_frames(probability, series)))
    like = parse(series.first.path, pixels=False)
    dataset = new_object(like, uid.SegmentationStorage, "SEG", key, label, series_number)
    fit_character_set(dataset, (structure.name for structure in structures))
    present = np.array([[index in own for own in frames] for index in range(len(series.images))])
    take_over(dataset, _outline(structures, present, series))
    for entry in (*dataset.DimensionOrganizationSequence, *dataset.DimensionIndexSequence):
        entry.DimensionOrganizationUID = derived_uid(key, "SEG", "dimensions")

    when = series.when or "19000101000000"  # required, and a retry must give the same
    rows, columns = layout_of(series).size
    dataset.update(
        item(ContentDate=when[:8], ContentTime=when[8:], ContentDescription=label[:64], Rows=rows, Columns=columns)
    )
    blank = _encode(np.zeros((rows, columns), np.uint8))  # highdicom keeps empty frames if there are no others
    dataset.PixelData = encapsulate(
        [
            frames[groups.FrameContentSequence[0].DimensionIndexValues[0] - 1].get(_index(_source(groups)), blank)
            for groups in dataset.PerFrameFunctionalGroupsSequence
        ]
    )
    _reference_the_real_images(dataset, series)
    if series.is_lossy:
        dataset.LossyImageCompression = "01"
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = uid.RLELossless
    return dataset


def _source(groups: Dataset) -> Dataset:
    return groups.DerivationImageSequence[0].SourceImageSequence[0]


def _index(to_stand_in: Dataset) -> int:
    return int(to_stand_in.ReferencedSOPInstanceUID.removeprefix(STAND_IN))


def _reference_the_real_images(dataset: Dataset, series: Series) -> None:
    sources = [*dataset.SourceImageSequence, *map(_source, dataset.PerFrameFunctionalGroupsSequence)]
    for source, index in [(source, _index(source)) for source in sources]:  # segments share a slice's item
        source.update(reference(series.images[index]))
    add_instance_references(dataset, series.images)


def _encoded_frames(probability: Volume, series: Series) -> Iterator[tuple[int, bytes]]:
    """Each frame that is not empty, after the index of its slice."""
    layout, grid = layout_of(series), grid_of(series)
    low, high = probability.grid.bounds
    # Where slices are uneven, half a step beyond the map's last one can reach the next.
    low[2], high[2] = probability.grid.z[0] - 0.005, probability.grid.z[-1] + 0.005
    if (window := grid.window(low, high)) is None:
        return
    slabs = (grid[window][start : start + SLICES, :, :] for start in range(0, len(grid[window].z), SLICES))
    values = (probability.resampled_to(slab).values.clamp_(0, 1).mul_(CERTAIN).round_().byte() for slab in slabs)
    stored = (part for slab in values for part in slab.cpu().numpy())
    frame = np.zeros(grid.shape[1:], np.uint8)
    for index, part in zip(range(len(series.images))[window[0]], stored, strict=True):
        if part.any():
            frame[window[1:]] = part
            yield index, _encode(layout.to_stored(frame))


def _encode(frame: np.ndarray) -> bytes:
    return RLELosslessEncoder.encode(
        frame.tobytes(),
        # pydicom's own encoder is slow, but GDCM aborts the process on an odd number of bytes.
        encoding_plugin="pydicom" if frame.size % 2 else "gdcm",
        rows=frame.shape[0],
        columns=frame.shape[1],
        number_of_frames=1,
        samples_per_pixel=1,
        bits_allocated=8,
        bits_stored=8,
        pixel_representation=0,
        photometric_interpretation="MONOCHROME2",
    )


def _outline(structures: Sequence[Structure], present: np.ndarray, series: Series) -> Dataset:
    """highdicom's segmentation, with frames of one pixel where `present` (slice, segment) says.

    Given the real frames, it would need them all at once as floats: 1.8 GB for 28 ROIs on a CBCT.
    """
    import highdicom as hd

    algorithm = hd.AlgorithmIdentificationSequence(
        MANUFACTURER, hd.sr.CodedConcept("123111", "DCM", "Deformable Models"), __version__
    )
    labels = unique_names(_as_label(structure.name) for structure in structures)
    segments = []
    for number, (structure, label) in enumerate(zip(structures, labels, strict=True), 1):
        category, kind = (hd.sr.CodedConcept(*entry) for entry in PROPERTIES.get(structure.kind, (TISSUE, TISSUE)))
        colour = hd.color.CIELabColor.from_rgb(*structure.colour)
        segments.append(
            hd.seg.SegmentDescription(number, label, category, kind, "AUTOMATIC", algorithm, display_color=colour)
        )
        if label != structure.name:
            segments[-1].SegmentDescription = structure.name[:1024]
    return hd.seg.Segmentation(
        _stand_ins(series),
        present[:, None, None].astype(np.float32),
        "FRACTIONAL",
        segments,
        fractional_type="PROBABILITY",
        max_fractional_value=CERTAIN,
        content_label="PROBABILITY",
        **PLACEHOLDERS,
        manufacturer_model_name=MANUFACTURER,
        software_versions=__version__,
        device_serial_number="0",
    )


def _as_label(name: str) -> str:
    """One value of at most 64 bytes, as validators count. One that is cut has room for a number that tells it apart."""
    whole = " ".join(name.replace("\\", "/").split()).encode()
    return (whole if len(whole) <= 64 else whole[:60]).decode(errors="ignore").rstrip()


def _stand_ins(series: Series) -> list[Dataset]:
    """The slices' geometry alone, since highdicom rejects much that real images have or lack."""
    layout, (thickness,) = layout_of(series), decimals(np.median(np.diff(series.z)).round(3))
    return [
        item(
            **NO_PATIENT,
            SOPClassUID=uid.CTImageStorage,
            SOPInstanceUID=f"{STAND_IN}{index}",
            Modality="CT",
            StudyInstanceUID=series.first.study,
            SeriesInstanceUID=series.uid,
            FrameOfReferenceUID=series.frame,
            Rows=1,
            Columns=1,
            SliceThickness=thickness,
            **image_plane(image.detail["position"], layout),
        )
        for index, image in enumerate(series.images)
    ]
