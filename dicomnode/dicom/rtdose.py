"""RT Dose Storage, with its DVH module."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydicom import Dataset, uid

from dicomnode.dicom.ct import image_plane
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header
from dicomnode.dicom.layout import Layout
from dicomnode.dicom.pixels import stored_values
from dicomnode.dicom.series import require_axial
from dicomnode.dicom.values import numbers
from dicomnode.dicom.writing import code, decimals, item, new_object, pixel_attributes, reference, set_encoded
from dicomnode.dose.dvh import Dvh
from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume

MOST_DVH_BINS = 3000  # of at most 20 bytes each, which Explicit VR can hold


def read_dose(parts: Sequence[Header]) -> Volume:
    """In gray: one dose, or the sum of a plan's beam doses."""
    first, *others = (_read_one(header) for header in parts)
    if not all(other.grid.same_as(first.grid) for other in others):
        raise Refusal("The beam doses are on different grids. Export the plan's total dose.")
    return Volume(sum((other.values for other in others), first.values), first.grid)


def _read_one(header: Header) -> Volume:
    if header.detail["units"] != "GY" or header.detail["type"] == "ERROR":
        what = "a dose difference" if header.detail["type"] == "ERROR" else f"in {header.detail['units']} units"
        raise Refusal(f"{header.name} is {what}, not a dose in gray. Export the absolute dose.")
    dataset = parse(header.path)
    keywords = "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "DoseGridScaling"
    corner, orientation, spacing, scaling = values = [numbers(dataset, keyword) for keyword in keywords]
    offsets = numbers(dataset, "GridFrameOffsetVector")
    frames = stored_values(dataset, header.name)
    if (
        [len(value) for value in values] != [3, 6, 2, 1]
        or not np.isfinite(np.concatenate([*values, offsets])).all()
        or min(*spacing, *scaling) <= 0
        or frames.ndim != 3
        or not len(frames) == len(offsets) == len(np.unique(offsets))
    ):
        raise Refusal(f"{header.name} is not a 3D dose grid with a position and a scaling. Export it again.")
    require_axial(orientation.tolist(), header.name)
    # PS3.3 C.8.8.3.2: offsets from the first frame along row x column, or else absolute z.
    normal = round(np.cross(orientation[:3], orientation[3:])[2])
    if abs(offsets[0]) < 1e-3:
        z = corner[2] + normal * offsets
    elif abs(offsets[0] - corner[2]) < 0.01:
        z = offsets
    else:
        raise Refusal(
            f"The first frame offset of {header.name} ({offsets[0]:g} mm) is neither 0 nor its z position "
            f"({corner[2]:g} mm), so its frames cannot be placed. Export it again."
        )
    layout = Layout(corner.tolist(), orientation.tolist(), spacing.tolist(), frames.shape[1:])
    gray = layout.to_patient(frames[z.argsort()]).astype(np.float32) * np.float32(scaling[0])
    return Volume.from_numpy(gray, layout.grid(np.sort(z), header.frame))


def write_dose(
    dose: Volume,
    like: Dataset,
    plan: Header | Dataset,
    key: str,
    label: str,
    series_number: int,
    effective: bool = False,
) -> Dataset:
    """A plan's dose, stored along the patient's axes. An `effective` one is biologically weighted."""
    dose = _on_even_frames(dose)
    grid = dose.grid
    # 16 bits resolve 1 mGy in 65 Gy, and dciodvfy cannot check a dose of 32.
    scaling = f"{max(float(dose.values.max()), 1e-3) / 65_500:.6e}"
    frames = np.rint(dose.numpy().clip(0).astype(float) / float(scaling)).astype("<u2")
    layout = Layout(grid.low.tolist(), (1, 0, 0, 0, 1, 0), grid.spacing[1::-1].tolist(), grid.shape[1:])
    dataset = new_object(like, uid.RTDoseStorage, "RTDOSE", key, label, series_number)
    dataset.update(
        item(
            OperatorsName=None,
            DoseUnits="GY",
            DoseType=_dose_type(effective),
            DoseSummationType="PLAN",
            DoseComment=label[:64],
            DoseGridScaling=scaling,
            ReferencedRTPlanSequence=[reference(plan)],
            NumberOfFrames=len(frames),
            FrameIncrementPointer=0x3004000C,
            GridFrameOffsetVector=decimals(grid.z - grid.z[0]),
            SliceThickness=None,
            **image_plane(layout.corner, layout),
            **pixel_attributes(frames),
        )
    )
    return dataset


def _on_even_frames(dose: Volume) -> Volume:
    """The standard allows uneven ones, but not every reader does. The finest spacing keeps each if it can."""
    x, y, z = dose.grid.axes
    if len(z) < 3 or np.ptp(steps := np.diff(z)) < 1e-3:
        return dose
    multiples = steps / steps.min()
    step = steps.min() if np.abs(multiples - multiples.round()).max() < 0.01 else steps.min() / 2
    even = np.linspace(z[0], z[-1], min(round((z[-1] - z[0]) / step), 4 * len(z)) + 1)
    return dose.resampled_to(Grid(x, y, even, dose.grid.frame))


def _dose_type(effective: bool) -> str:
    return "EFFECTIVE" if effective else "PHYSICAL"


def mark_deformed(
    dose: Dataset, registration_uids: Sequence[str], radiobiological: bool = False, by_fractions: bool = True
) -> None:
    dose.SpatialTransformOfDose = "NON_RIGID"
    dose.ReferencedSpatialRegistrationSequence = [
        item(ReferencedSOPClassUID=uid.DeformableSpatialRegistrationStorage, ReferencedSOPInstanceUID=each)
        for each in registration_uids
    ]
    dose.DerivationCodeSequence = [code("121370", "Composed from prior doses")]
    if by_fractions:
        dose.DerivationCodeSequence.append(code("121378", "Composed with weighting for fractions delivered"))
    if radiobiological:
        dose.DerivationCodeSequence.append(code("121377", "Composed with radiobiological effects"))


def add_dvhs(dose: Dataset, structure_set: Header, dvhs: Mapping[int, Dvh], effective: bool = False) -> None:
    """Cumulative DVHs, by the ROI numbers of that structure set."""
    if dvhs:
        dose.ReferencedStructureSetSequence = [reference(structure_set)]
        dose.DVHSequence = [_dvh_item(number, dvh, effective) for number, dvh in dvhs.items()]


def _dvh_item(number: int, dvh: Dvh, effective: bool) -> Dataset:
    width = 0.01 * max(1, int(np.ceil(dvh.dose_gy[-1] / 0.01 / (MOST_DVH_BINS - 2))))
    volumes = dvh.volume_at(width * np.arange(int(dvh.dose_gy[-1] / width) + 2))
    entry = item(
        DVHReferencedROISequence=[item(ReferencedROINumber=number, DVHROIContributionType="INCLUDED")],
        DVHType="CUMULATIVE",
        DoseUnits="GY",
        DoseType=_dose_type(effective),
        DVHDoseScaling=1,
        DVHVolumeUnits="CM3",
        DVHNumberOfBins=len(volumes),
        DVHMinimumDose=f"{dvh.dose_gy[0]:.6g}",
        DVHMaximumDose=f"{dvh.dose_gy[-1]:.6g}",
        DVHMeanDose=f"{dvh.mean_gy:.6g}",
    )
    set_encoded(entry, "DVHData", "\\".join(f"{width:.2f}\\{volume:.6g}" for volume in volumes))
    return entry
