"""NIfTI, NRRD and MHA files."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume

SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")


def read_image(path: Path, frame: str) -> Volume:
    try:
        image = sitk.ReadImage(str(path))
    except RuntimeError as error:
        raise Refusal(f"{path} cannot be read as an image: {str(error).splitlines()[-1].strip()}") from error
    if image.GetDimension() != 3 or image.GetNumberOfComponentsPerPixel() != 1 or min(image.GetSize()) < 2:
        raise Refusal(f"{path} is not a 3D image with one value in each voxel.")
    image = sitk.DICOMOrient(image, "LPS")
    if not np.allclose(image.GetDirection(), np.eye(3).ravel(), atol=5e-4):
        raise Refusal(f"{path} is tilted or oblique. Resample it onto the patient's axes.")
    values = sitk.GetArrayFromImage(image).astype(np.float32)
    known = np.isfinite(values)
    values[~known] = values[known].min(initial=-1024)  # unknown, as a scanner's padding is
    return Volume.from_numpy(values, Grid.regular(image.GetOrigin(), image.GetSpacing(), image.GetSize(), frame))


def write_field(field: DisplacementField, path: Path) -> None:
    """As ITK's displacement field transform reads it: from the fixed image to the moving one."""
    image = sitk.GetImageFromArray(field.vectors.movedim(0, -1).cpu().numpy(), isVector=True)
    image.SetOrigin(field.grid.low.tolist())
    image.SetSpacing(field.grid.spacing.tolist())
    sitk.WriteImage(image, str(path), useCompression=True)
