"""Small DICOM inputs, written with pydicom alone, so that a fault in our writers cannot hide one in our readers."""

import datetime
from io import BytesIO

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.inputs import read_inputs

PATIENT_ID, PATIENT_NAME = "ID-4711", "Testcase^Zebra"
STUDY, FRAME = "1.2.3.1", "1.2.3.2"
MONDAY = datetime.date(2026, 3, 2)
# Along a row, then down a column (PS3.3 C.8.8.12.1.2).
POSITIONS = {
    "HFS": (1, 0, 0, 0, 1, 0),
    "HFP": (-1, 0, 0, 0, -1, 0),
    "FFS": (-1, 0, 0, 0, 1, 0),
    "FFP": (1, 0, 0, 0, -1, 0),
    "HFDL": (0, -1, 0, 1, 0, 0),
    "HFDR": (0, 1, 0, -1, 0, 0),
    "FFDL": (0, 1, 0, 1, 0, 0),
    "FFDR": (0, -1, 0, -1, 0, 0),
}


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def reference(to, **more):
    return item(ReferencedSOPClassUID=to.SOPClassUID, ReferencedSOPInstanceUID=to.SOPInstanceUID, **more)


def save(path, sop_class, modality, attributes):
    dataset = item(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), SeriesInstanceUID=uid.generate_uid())
    dataset.update({"Modality": modality, "PatientID": PATIENT_ID, "PatientName": PATIENT_NAME, "StudyID": "1"})
    dataset.update({"StudyInstanceUID": STUDY, "FrameOfReferenceUID": FRAME} | attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return dataset


def edit(path, **attributes):
    """One file, or all in a folder. None deletes an attribute."""
    for file in sorted(path.rglob("*.dcm")) if path.is_dir() else [path]:
        dataset = pydicom.dcmread(file)
        for keyword, value in attributes.items():
            delattr(dataset, keyword) if value is None else setattr(dataset, keyword, value)
        dataset.save_as(file)


def images_of(slices):
    """What `write_ct` gives, as another program would read it."""
    return [pydicom.dcmread(BytesIO(b"".join(pieces))) for _, pieces in slices.files()]


def collect(*paths, cbct_sources=()):
    return Collection(read_inputs(paths, paths[0].parent).require_readable(), cbct_sources)


def _plane(position, size, spacing):
    """The (row, column, xy) positions of a plane centred on the origin, and its attributes."""
    along_row, down_column = np.reshape(POSITIONS[position], (2, 3))[:, :2]
    rows, columns = ((np.arange(count) - (count - 1) / 2) * step for count, step in zip(size, spacing, strict=True))
    xy = rows[:, None, None] * down_column + columns[:, None] * along_row
    return xy, {"ImageOrientationPatient": list(POSITIONS[position]), "PixelSpacing": list(spacing)}


def _pixels(array):
    bits = 8 * array.itemsize
    return {
        "Rows": array.shape[-2],
        "Columns": array.shape[-1],
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(array.dtype.kind == "i"),
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "PixelData": array.tobytes(),
    }


def ct(folder, hounsfield, heights, position="HFS", size=(24, 32), spacing=(3.0, 2.0), **attributes):
    """`hounsfield(x, y, z)` on slices at those heights."""
    xy, geometry = _plane(position, size, spacing)
    shared = {"SeriesInstanceUID": uid.generate_uid(), "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], **geometry}
    shared |= {"PatientPosition": position, "RescaleSlope": 1, "RescaleIntercept": -1024} | attributes
    slices = []
    for number, z in enumerate(heights, 1):
        values = hounsfield(xy[..., 0], xy[..., 1], np.full(size, float(z)))
        stored = np.rint((values - shared["RescaleIntercept"]) / shared["RescaleSlope"]).astype("<i2")
        own = {"InstanceNumber": number, "ImagePositionPatient": [*xy[0, 0], float(z)], **_pixels(stored)}
        slices.append(save(folder / f"{number:03d}.dcm", uid.CTImageStorage, "CT", shared | own))
    return slices


def dose(path, gray, heights, plan=None, position="HFS", size=(30, 44), spacing=(3.0, 2.0), **attributes):
    xy, geometry = _plane(position, size, spacing)
    normal = np.cross(POSITIONS[position][:3], POSITIONS[position][3:])[2]
    heights = np.array(heights, float)[::normal]
    frames = np.array([gray(xy[..., 0], xy[..., 1], np.full(size, z)) for z in heights])
    own = {
        "DoseUnits": "GY",
        "DoseType": "PHYSICAL",
        "DoseSummationType": "PLAN",
        "DoseGridScaling": 1e-5,
        "NumberOfFrames": len(frames),
        "ImagePositionPatient": [*xy[0, 0], heights[0]],
        "GridFrameOffsetVector": ((heights - heights[0]) * normal).tolist(),
        "ReferencedRTPlanSequence": [reference(plan)] if plan else [],
    }
    pixels = _pixels(np.rint(frames / 1e-5).astype("<u4"))
    return save(path, uid.RTDoseStorage, "RTDOSE", geometry | own | pixels | attributes)


def square(half, centre=(0, 0)):
    return np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * half + np.array(centre, float)


def circle(radius, centre=(0, 0), count=90):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return radius * np.c_[np.cos(angles), np.sin(angles)] + centre


def prism(polygon, heights):
    return [np.c_[polygon, np.full(len(polygon), z)] for z in heights]


def structure_set(path, rois, slices=(), kinds=None, **attributes):
    """`rois` are pairs of a name and its (n, 3) contours."""
    frame = attributes.get("FrameOfReferenceUID", FRAME)
    own = {"StructureSetLabel": "Drawn", "StructureSetROISequence": [], "ROIContourSequence": []}
    own["RTROIObservationsSequence"] = []
    for number, (name, contours) in enumerate(rois, 11):
        own["StructureSetROISequence"].append(item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame))
        drawn = [item(ContourGeometricType="CLOSED_PLANAR", ContourData=c.round(4).ravel().tolist()) for c in contours]
        own["ROIContourSequence"].append(item(ReferencedROINumber=number, ContourSequence=drawn))
        kind = (kinds or {}).get(name, "ORGAN")
        own["RTROIObservationsSequence"].append(item(ReferencedROINumber=number, RTROIInterpretedType=kind))
    if slices:
        series = item(SeriesInstanceUID=slices[0].SeriesInstanceUID, ContourImageSequence=list(map(reference, slices)))
        study = item(RTReferencedSeriesSequence=[series])
        own["ReferencedFrameOfReferenceSequence"] = [item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])]
    return save(path, uid.RTStructureSetStorage, "RTSTRUCT", own | attributes)


def plan(path, structures, fractions, radiation="PHOTON", **attributes):
    own = {
        "RTPlanLabel": "Clinical",
        "ReferencedStructureSetSequence": [reference(structures)],
        "FractionGroupSequence": [item(NumberOfFractionsPlanned=fractions)],
        "BeamSequence": [item(BeamNumber=number, RadiationType=radiation) for number in (1, 2)],
    }
    return save(path, uid.RTPlanStorage, "RTPLAN", own | attributes)


def registration(path, planning, cbct, to_planning, **attributes):
    def entry(slices, matrix):
        rigid = item(FrameOfReferenceTransformationMatrix=matrix.round(9).ravel().tolist())
        return item(
            FrameOfReferenceUID=slices[0].FrameOfReferenceUID,
            ReferencedImageSequence=list(map(reference, slices)),
            MatrixRegistrationSequence=[item(MatrixSequence=[rigid])],
        )

    own = {"ContentLabel": "ONLINEMATCH", "ContentDate": cbct[0].SeriesDate, "ContentTime": "080500"}
    own["RegistrationSequence"] = [entry(cbct, to_planning), entry(planning, np.eye(4))]
    return save(path, uid.SpatialRegistrationStorage, "REG", own | attributes)


def record(path, plan, fraction, day, ending="NORMAL"):
    beams = [
        item(CurrentFractionNumber=fraction, ReferencedBeamNumber=number, TreatmentTerminationStatus=status)
        for number, status in ((1, "NORMAL"), (2, ending))
    ]
    own = {"TreatmentDate": f"{day:%Y%m%d}", "TreatmentSessionBeamSequence": beams}
    return save(
        path, uid.RTBeamsTreatmentRecordStorage, "RTRECORD", own | {"ReferencedRTPlanSequence": [reference(plan)]}
    )


def limb(x, y, z, seed=0):
    """A cylinder of mottled tissue, 76 mm across."""
    rng = np.random.default_rng(seed)
    waves = zip(rng.normal(0, 0.17, (24, 3)), rng.uniform(0, 7, 24), strict=True)
    mottle = 50 * sum(np.sin(a * x + b * y + c * z + phase) for (a, b, c), phase in waves)
    return -1000 + (1000 + mottle.clip(-300)) / (1 + np.exp(np.hypot(x, y) - 38))


def slope(x, y, z):
    """A dose that rises by 0.5 Gy for each mm to the left, so that every shift has a known effect."""
    return 60 + 0.5 * x


class Course:
    """A limb with the ROI 'Cube' at its centre, and a plan of 30 fractions."""

    def __init__(self, folder):
        self.folder, heights = folder, np.arange(-30, 31, 3)
        self.ct = ct(folder / "ct", limb, heights, size=(48, 48), spacing=(2, 2))
        rois = [("Cube", prism(square(10), heights[7:14]))]
        self.structures = structure_set(folder / "rtstruct.dcm", rois, self.ct)
        self.plan = plan(folder / "rtplan.dcm", self.structures, 30)
        self.dose = dose(folder / "rtdose.dcm", slope, heights, self.plan)

    def add_cbct(self, days=0, error=(0, 0, 0), matched=True, name=None, anatomy=limb, **attributes):
        """`days` after a Monday, with all tissue `error` mm from where the couch match puts it."""
        folder, to_planning = self.folder / (name or f"day_{days}"), np.eye(4)
        to_planning[:3, 3] = 7, -4, 5

        def seen(*position):
            return (
                0.9 * (anatomy(*(p + m - e for p, m, e in zip(position, (7, -4, 5), error, strict=True))) + 1000) - 1000
            )

        own = {"FrameOfReferenceUID": uid.generate_uid(), "ManufacturerModelName": "Patient Verification"}
        own |= {"SeriesDate": f"{MONDAY + datetime.timedelta(days):%Y%m%d}", "SeriesTime": "080000"}
        slices = ct(folder / "cbct", seen, np.arange(-30, 21, 2.5), size=(56, 56), spacing=(2, 2), **own | attributes)
        if matched:
            patient = {"PatientID": slices[0].PatientID}
            registration(folder / "reg.dcm", self.ct, slices, to_planning, **patient)
        return slices

    def add_dose(self, cbct, plan=None, name="recalculated", gray=slope, **attributes):
        """A dose in the frame of a CBCT's slices."""
        frame = {"FrameOfReferenceUID": cbct[0].FrameOfReferenceUID}
        return dose(self.folder / f"{name}.dcm", gray, np.arange(-36, 31, 3), plan, **frame | attributes)

    def add_plan(self, slices, fractions, name="copy", radiation="PHOTON"):
        """A plan labelled `name`, with its own structure set on those slices."""
        frame, rois = {"FrameOfReferenceUID": slices[0].FrameOfReferenceUID}, [("Cube", prism(square(10), [0]))]
        structures = structure_set(self.folder / f"{name}_rtstruct.dcm", rois, slices, **frame)
        return plan(self.folder / f"{name}_rtplan.dcm", structures, fractions, radiation, RTPlanLabel=name, **frame)
