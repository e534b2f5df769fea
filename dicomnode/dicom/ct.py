"""CT Image Storage."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from pydicom import Dataset, uid

from dicomnode.dicom.encoding import parse
from dicomnode.dicom.frames import frames_in
from dicomnode.dicom.header import Header
from dicomnode.dicom.layout import Layout
from dicomnode.dicom.pixels import stored_values
from dicomnode.dicom.series import Series
from dicomnode.dicom.slices import Encoded, Slices, encoded
from dicomnode.dicom.values import numbers
from dicomnode.dicom.writing import code, decimals, derived_uid, item, new_object, pixel_attributes, reference
from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume

PADDING_HU = -1024.0


def layout_of(series: Series) -> Layout:
    detail = series.first.detail
    return Layout(detail["position"], detail["orientation"], detail["spacing"], detail["size"])


def grid_of(series: Series) -> Grid:
    return layout_of(series).grid(series.z, series.frame)


def read_ct(series: Series) -> Volume:
    """Hounsfield units, with padding as air. The series' geometry must have been checked."""
    series.check_pixels()
    layout, grid = layout_of(series), grid_of(series)
    values = np.empty(grid.shape, np.float32)
    planes_in: dict[str, list[tuple[np.ndarray, Header]]] = defaultdict(list)
    for plane, header in zip(values, series.images, strict=True):
        planes_in[header.path].append((plane, header))
    for path, planes in planes_in.items():
        dataset = parse(path)
        frames, stored = frames_in(dataset), stored_values(dataset, series.name).reshape(-1, *layout.size)
        for plane, header in planes:
            index = _index(header)
            plane[:] = _hounsfield(layout.to_patient(stored[index]), frames[index], series.name)
    return Volume.from_numpy(values, grid)


def _index(image: Header) -> int:
    return int(image.detail.get("frame_number", 1)) - 1


def _hounsfield(stored: np.ndarray, frame: Dataset, name: str) -> np.ndarray:
    slope, intercept = _decimal(frame, "RescaleSlope"), _decimal(frame, "RescaleIntercept")
    if not slope or intercept is None:
        raise Refusal(f"{name} has no rescale slope and intercept, so no HU. Export it again.")
    values = stored * np.float64(slope)
    values += intercept
    padding, limit = frame.get("PixelPaddingValue"), frame.get("PixelPaddingRangeLimit")
    if isinstance(padding, int):
        # Scanners disagree on whether the attribute is signed: read its bits as the pixels' are read.
        low, high = np.sort(np.array([padding, limit if isinstance(limit, int) else padding]).astype(stored.dtype))
        values[(stored >= low) & (stored <= high)] = PADDING_HU
    return values


def _decimal(frame: Dataset, keyword: str) -> float | None:
    """None unless the attribute is one finite number."""
    try:
        (value,) = numbers(frame, keyword)
    except ValueError:
        return None
    return float(value) if np.isfinite(value) else None


def derived_images(source: Series, key: str) -> list[Header]:
    """The headers that `write_ct` will give the slices, for objects that reference them."""
    return [
        replace(
            header,
            uid=derived_uid(key, "CT", number),
            sop_class=uid.CTImageStorage,
            series=derived_uid(key, "CT"),
            ours=True,
            detail={name: value for name, value in header.detail.items() if name != "frame_number"},
        )
        for number, header in enumerate(source.images, 1)
    ]


def write_ct(volume: Volume, source: Series, key: str, label: str, series_number: int, derivation: str) -> Slices:
    """A derived series with the source's geometry, pixel for pixel."""
    if not volume.grid.same_as(grid_of(source)):
        raise ValueError("a derived CT must be on its source's grid")
    like, layout = parse(source.first.path, pixels=False), layout_of(source)
    kvp = _decimal(frames_in(like)[_index(source.first)], "KVP")
    slope = max(1, int(np.ceil(max(abs(float(end)) for end in volume.values.aminmax()) / 32767)))
    planes = volume.numpy()

    def pixels(index: int) -> np.ndarray:
        return np.rint(layout.to_stored(planes[index] if slope == 1 else planes[index] / slope)).astype("<i2", "C")

    shared = new_object(like, uid.CTImageStorage, "CT", key, label, series_number)
    shared.update(
        item(
            ImageType=["DERIVED", "SECONDARY", "AXIAL"],
            DerivationDescription=derivation,
            AcquisitionNumber=None,
            Laterality=None,
            PatientPosition=like.get("PatientPosition"),
            KVP=decimals(kvp) if kvp else None,  # planning systems choose their HU calibration by it
            WindowCenter=-400,
            WindowWidth=1600,
            RescaleIntercept=0,
            RescaleSlope=slope,
            **image_plane(source.first.detail["position"], layout),
            **pixel_attributes(pixels(0)),
        )
    )
    if source.is_lossy:
        shared.LossyImageCompression = "01"  # PS3.3 C.7.6.1.1.5: it stays so in all that is derived
    uids = [derived_uid(key, "CT", number) for number in range(1, len(planes) + 1)]
    return Slices(shared, _in_every_series(source), uids, pixels)


@lru_cache(1)
def _in_every_series(source: Series) -> list[Encoded]:
    """What each slice has of its own, and has alike in all that is derived from one source."""
    purpose = [code("121322", "Source image for image processing operation")]
    return [
        encoded(
            item(
                InstanceNumber=number,
                SourceImageSequence=[reference(header, PurposeOfReferenceCodeSequence=purpose)],
                SliceThickness=decimals(thickness),
                ImagePositionPatient=decimals(header.detail["position"]),
            )
        )
        for number, (header, thickness) in enumerate(
            zip(source.images, np.abs(np.gradient(source.z)).round(3), strict=True), 1
        )
    ]


def image_plane(position: Sequence[float], layout: Layout) -> dict[str, object]:
    return {
        "ImagePositionPatient": decimals(position),
        "ImageOrientationPatient": decimals(layout.orientation),
        "PixelSpacing": decimals(layout.spacing),
    }
