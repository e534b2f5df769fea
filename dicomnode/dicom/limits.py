"""How much an input may hold: more than clinics bring, and less than would stall the program or fill its memory."""

from typing import NamedTuple

from dicomnode.errors import Refusal


class Unreadable(Refusal):
    """Why an object cannot be read. The cause quotes none of its values, and so may be logged."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause, self.remedy = cause, remedy


class Limit(NamedTuple):
    most: int
    of: str
    remedy: str

    def __str__(self) -> str:
        if self.of.startswith("bytes") and self.most % 2**30 == 0:
            return f"{self.most >> 30}{self.of.replace('bytes', ' GiB')}"
        return f"{self.most:,} {self.of}"

    def check(self, count: float, name: str = "it") -> None:
        if count > self.most:
            raise Unreadable(f"{name} is past the limit of {self}", self.remedy)


_UNLIKE_ANY = "No clinical object is like that: ask the maker of the system that wrote it."
_UNPACK = "Unpack it, and give the folder."
_COARSER = "Export a smaller region, or a coarser grid."

OBJECT = Limit(2 * 2**30, "bytes in one object", _COARSER)
INFLATED = Limit(2**30, "bytes in a deflated object, once inflated", "Export it without deflating it.")
NESTING = Limit(32, "levels of nested sequences", _UNLIKE_ANY)
ELEMENTS = Limit(3_000_000, "attributes and items in one object", _UNLIKE_ANY)
FRAMES = Limit(10_000, "frames in one object", _COARSER)
PIXELS = Limit(4096**2, "pixels in one slice or frame", _COARSER)
IMAGE = Limit(2**29, "voxels in a CT series or an image file", "Crop it, or reconstruct it with larger voxels.")
DOSE = Limit(2**27, "voxels in a dose", _COARSER)
DEFORMATION = Limit(2**27, "vectors in a deformation grid", _COARSER)
ROIS = Limit(2_000, "ROIs in a structure set", "Export only the ROIs that are needed.")
CONTOURS = Limit(250_000, "contours in a structure set", ROIS.remedy)
POINTS = Limit(20_000_000, "contour points in a structure set", ROIS.remedy)
MEMBERS = Limit(200_000, "members in a zip file", _UNPACK)
ZIP_NESTING = Limit(4, "levels of zip files in zip files", _UNPACK)
UNZIPPED = Limit(32 * 2**30, "bytes of DICOM in a zip file, once unpacked", _UNPACK)
EXPANSION = Limit(200, "times its size for a zip file that unpacks to over 1 GiB", _UNPACK)
ANY_EXPANSION_BYTES = 2**30  # a phantom's images shrink a thousandfold
