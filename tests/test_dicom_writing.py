from io import BytesIO

import numpy as np
import pydicom
import pytest
from dicompylercore.dvh import DVH
from pydicom import uid

from dicomnode.dicom.ct import read_ct, write_ct
from dicomnode.dicom.rtdose import add_dvhs, read_dose, write_dose
from dicomnode.dicom.rtstruct import write_structures
from dicomnode.dicom.writing import decimals
from dicomnode.dose.dvh import Dvh
from dicomnode.geometry.solids import Plane
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from tests import builders
from tests.builders import circle, collect
from tests.scoring import dose_points, gray


def reread(dataset, tmp_path, syntax=uid.ExplicitVRLittleEndian):
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(tmp_path / "written", enforce_file_format=True)
    return pydicom.dcmread(tmp_path / "written")


@pytest.mark.parametrize("position", builders.POSITIONS)
def test_a_derived_ct_is_stored_as_its_source_was(tmp_path, position):
    sources = builders.ct(tmp_path, builders.limb, [0, 3, 6, 12, 18], position)
    sources[0].add_new(0x00091001, "LO", "private")
    sources[0].save_as(tmp_path / "001.dcm")
    (series,) = collect(tmp_path).cts()
    for source, ours in zip(
        sources, builders.images_of(write_ct(read_ct(series), series, "key", "SYNTH", 1, "")), strict=True
    ):
        assert np.array_equal(ours.pixel_array, source.pixel_array - 1024)
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "PatientPosition"):
            assert ours[keyword].value == source[keyword].value
        assert ours.SOPInstanceUID != source.SOPInstanceUID
        assert not any(element.is_private for element in ours)


def test_a_derived_slice_has_the_bytes_that_pydicom_gives_it(course):
    (series,) = collect(course.folder).cts()
    for _, pieces in write_ct(read_ct(series), series, "key", "SYNTH", 1, "Atemkurve ±ş").files():
        pydicom.dcmread(BytesIO(ours := b"".join(pieces))).save_as(theirs := BytesIO(), enforce_file_format=True)
        assert ours == theirs.getvalue()


def test_very_dense_metal_does_not_overflow(course):
    (series,) = collect(course.folder).cts()
    ct = read_ct(series)
    ours = builders.images_of(write_ct(Volume(ct.values * 0 + 50_000, ct.grid), series, "key", "SYNTH", 1, ""))[0]
    assert ours.pixel_array.min() * float(ours.RescaleSlope) == pytest.approx(50_000, abs=2)


def test_a_decimal_string_has_at_most_16_bytes():
    (written,) = decimals([-6.3554956912994385])
    assert len(written) <= 16
    assert float(written) == pytest.approx(-6.3554956912994385, abs=1e-8)


def test_a_dose_from_a_feet_first_grid_keeps_its_place(course, tmp_path):
    def tilted(x, y, z):
        return 60 + 0.5 * x + 0.3 * y - 0.2 * z

    builders.dose(course.folder / "rtdose.dcm", tilted, [-9, -3, 0, 3], position="FFDL")
    dose = read_dose(collect(course.folder).of_kind("RTDOSE"))
    ours = reread(write_dose(dose, course.ct[0], course.plan, "key", "ACCUM", 1), tmp_path)
    assert np.allclose(gray(ours), tilted(*np.moveaxis(dose_points(ours), -1, 0)), atol=1e-3)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_long_dvhs_and_contours_are_readable_in_both_encodings(course, tmp_path, syntax):
    collection = collect(course.folder)
    dose = write_dose(read_dose(collection.of_kind("RTDOSE")), course.ct[0], course.plan, "key", "ACCUM", 1)
    add_dvhs(dose, *collection.structure_sets(), {11: Dvh(np.linspace(0, 70, 50), np.linspace(123.456, 0, 50), 35)})
    assert DVH.from_dicom_dvh(reread(dose, tmp_path, syntax), 11).mean == pytest.approx(35, abs=0.05)

    ring = Structure("Rückenmark", builders.FRAME, (Plane(0.0, (circle(200, count=5000),)),))
    written = write_structures([ring], collection.cts()[0].images, course.ct[0], "key", "SYNTH", 1, "")
    ours = reread(written, tmp_path, syntax)
    vertices = np.reshape(ours.ROIContourSequence[0].ContourSequence[0].ContourData, (-1, 3)).astype(float)
    assert np.linalg.norm(vertices + np.roll(vertices, 1, axis=0), axis=1) / 2 == pytest.approx(200, abs=0.03)
    assert np.linalg.norm(vertices, axis=1) == pytest.approx(200, abs=0.01)
    assert ours.StructureSetROISequence[0].ROIName == "Rückenmark"


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_uneven_dose_frames_are_written_even_and_old_dates_as_new_ones(course, tmp_path):
    builders.dose(tmp_path / "uneven.dcm", lambda x, y, z: 30 + 0.5 * z, [-10, -5, 0, 7, 14])
    course.ct[0].update({"StudyDate": "2026.03.02", "StudyTime": "08:30:00.5"})
    dose = read_dose(collect(tmp_path / "uneven.dcm").of_kind("RTDOSE"))
    ours = write_dose(dose, course.ct[0], course.plan, "key", "ACCUM", 1)
    heights = ours.ImagePositionPatient[2] + np.array(ours.GridFrameOffsetVector, float)
    assert heights == pytest.approx(np.linspace(-10, 14, len(heights)))
    stored = np.frombuffer(ours.PixelData, "<u2").reshape(len(heights), -1)
    assert stored[:, 0] * ours.DoseGridScaling == pytest.approx(30 + 0.5 * heights, abs=1e-3)
    assert (ours.StudyDate, ours.StudyTime) == ("20260302", "083000.5")
