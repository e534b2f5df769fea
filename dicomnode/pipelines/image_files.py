"""NIfTI, NRRD and MHA files."""

import gzip
import math
import os
import re
import zlib
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from dicomnode.dicom import limits
from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume

HEADER_BYTES = 2**20
# By suffix, since ITK would otherwise try every format that it knows on the content.
READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}


def read_image(path: Path, frame: str) -> Volume:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(READERS.get(path.suffix.lower(), "NiftiImageIO"))
    try:
        _check_data_files(path, reader.GetImageIO())
        reader.ReadImageInformation()
        if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1 or min(reader.GetSize()) < 2:
            raise Refusal(f"{path} is not a 3D image with one value in each voxel.")
        limits.IMAGE.check(math.prod(reader.GetSize()), str(path))
        if reader.GetImageIO() == "NiftiImageIO":
            _check_nifti_is_whole(path, reader)
        image = sitk.DICOMOrient(reader.Execute(), "LPS")
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(f"{path} cannot be read as an image: {getattr(error, 'strerror', None) or error}.") from error
    except RuntimeError as error:
        raise Refusal(f"{path} cannot be read as an image: {str(error).splitlines()[-1].strip()}") from error
    if not np.allclose(image.GetDirection(), np.eye(3).ravel(), atol=5e-4):
        raise Refusal(f"{path} is tilted or oblique. Resample it onto the patient's axes.")
    values = sitk.GetArrayFromImage(image).astype(np.float32)
    known = np.isfinite(values)
    values[~known] = values[known].min(initial=-1024)  # unknown, as a scanner's padding is
    return Volume.from_numpy(values, Grid.regular(image.GetOrigin(), image.GetSpacing(), image.GetSize(), frame))


def _check_nifti_is_whole(path: Path, reader: sitk.ImageFileReader) -> None:
    """ITK reads a truncated one without complaint."""
    offset, bits = (int(float(reader.GetMetaData(key))) for key in ("vox_offset", "bitpix"))
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        stream.seek(max(offset + math.prod(reader.GetSize()) * bits // 8 - 1, 0))
        if not stream.read(1):
            raise EOFError("it is truncated")


def _check_data_files(path: Path, reader: str) -> None:
    """A header may name another file that holds its voxels, and ITK would read any file at all."""
    with path.open("rb") as stream:
        start = stream.read(HEADER_BYTES).decode("latin-1")
    if reader == "NrrdImageIO":
        header = re.split(r"\n\r?\n|\r\r", start, maxsplit=1)[0]
        names, whole = re.findall(r"(?i)[\r\n]data ?file: [ \t]*([^\r\n]*)", header), len(header) < HEADER_BYTES
    elif reader == "MetaImageIO":  # whose header ends with this key
        names = [name.strip() for name in re.findall(r"ElementDataFile[\s=:]*([^\r\n]*)", start)]
        names, whole = [name for name in names if name not in ("LOCAL", "Local", "local")], "\nElementDataFile" in start
    else:
        return
    if not whole:
        raise Refusal(f"{path} cannot be read as an image: its header has no end. Save it again.")
    for name in names:
        own = Path(os.fsdecode(name.encode("latin-1")))
        if re.match(r"LIST|[/\\~]|-$|.:|.*%", name) or ".." in own.parts or not (path.parent / own).is_file():
            raise Refusal(
                f"{path} names a data file that is missing, outside its folder, or one of several. Put the one data "
                "file beside it, or save the image as a single .mha or .nrrd file."
            )


def write_field(field: DisplacementField, path: Path) -> None:
    """As ITK's displacement field transform reads it: from the fixed image to the moving one."""
    image = sitk.GetImageFromArray(field.vectors.movedim(0, -1).cpu().numpy(), isVector=True)
    image.SetOrigin(field.grid.low.tolist())
    image.SetSpacing(field.grid.spacing.tolist())
    sitk.WriteImage(image, str(path), useCompression=True)
