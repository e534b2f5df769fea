"""CT Image Storage."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from pydicom import Dataset, uid

from dicomnode.dicom.header import Header, numbers, parse
from dicomnode.dicom.layout import Layout
from dicomnode.dicom.series import Series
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


def stored_values(dataset: Dataset, name: str) -> np.ndarray:
    try:
        return np.asarray(dataset.pixel_array)
    except (AttributeError, NotImplementedError, RuntimeError, ValueError) as error:
        syntax = dataset.file_meta.TransferSyntaxUID.name
        raise Refusal(
            f"The pixels of {name} ({syntax}) are damaged or cannot be decoded. Export it again, uncompressed."
        ) from error


def read_ct(series: Series) -> Volume:
    """Hounsfield units, with padding as air. The series' geometry must have been checked."""
    layout, grid = layout_of(series), grid_of(series)
    values = np.empty(grid.shape, np.float32)
    for plane, header in zip(values, series.images, strict=True):
        dataset = parse(header.path)
        stored = layout.to_patient(stored_values(dataset, series.name))
        slope, intercept = numbers(dataset, "RescaleSlope"), numbers(dataset, "RescaleIntercept")
        if len(slope) != 1 or len(intercept) != 1 or not slope[0] or not np.isfinite(slope + intercept).all():
            raise Refusal(f"{series.name} has no rescale slope and intercept, so no HU. Export it again.")
        plane[:] = stored * slope[0] + intercept[0]
        padding = dataset.get("PixelPaddingValue")
        if isinstance(padding, int):
            limit = dataset.get("PixelPaddingRangeLimit", padding)
            # Scanners disagree on whether the attribute is signed: read its bits as the pixels' are read.
            low, high = np.sort(np.array([padding, limit]).astype(stored.dtype))
            plane[(stored >= low) & (stored <= high)] = PADDING_HU
    return Volume.from_numpy(values, grid)


def derived_images(source: Series, key: str) -> list[Header]:
    """The headers that `write_ct` will give the slices, for objects that reference them."""
    return [
        replace(header, uid=derived_uid(key, "CT", number), series=derived_uid(key, "CT"), ours=True)
        for number, header in enumerate(source.images, 1)
    ]


def write_ct(
    volume: Volume, source: Series, key: str, label: str, series_number: int, derivation: str
) -> Iterator[Dataset]:
    """A derived series with the source's geometry, pixel for pixel."""
    if not volume.grid.same_as(grid_of(source)):
        raise ValueError("a derived CT must be on its source's grid")
    like, layout = parse(source.first.path), layout_of(source)
    slope = max(1, int(np.ceil(max(float(volume.values.max()), -float(volume.values.min())) / 32767)))
    for number, (header, plane) in enumerate(zip(source.images, volume.numpy(), strict=True), 1):
        image = new_object(like, uid.CTImageStorage, "CT", key, label, series_number, number)
        purpose = code("121322", "Source image for image processing operation")
        image.update(
            item(
                ImageType=["DERIVED", "SECONDARY", "AXIAL"],
                DerivationDescription=derivation,
                SourceImageSequence=[reference(header, PurposeOfReferenceCodeSequence=[purpose])],
                AcquisitionNumber=None,
                Laterality=None,
                PatientPosition=like.get("PatientPosition"),
                KVP=_copied(like, "KVP"),  # planning systems choose their HU calibration by it
                SliceThickness=decimals(np.abs(np.gradient(source.z))[number - 1].round(3)),
                WindowCenter=-400,
                WindowWidth=1600,
                RescaleIntercept=0,
                RescaleSlope=slope,
                **image_plane(header.detail["position"], layout),
                **pixel_attributes(layout.to_stored(np.rint(plane / slope)).astype("<i2")),
            )
        )
        yield image


def image_plane(position: Sequence[float], layout: Layout) -> dict[str, object]:
    return {
        "ImagePositionPatient": decimals(position),
        "ImageOrientationPatient": decimals(layout.orientation),
        "PixelSpacing": decimals(layout.spacing),
    }


def _copied(source: Dataset, keyword: str) -> list[str] | None:
    return decimals(numbers(source, keyword)) or None
