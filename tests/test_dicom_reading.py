import shutil
import zipfile

import numpy as np
import pydicom
import pytest
from pydicom import uid

from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.reg import read_match
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.errors import Refusal
from tests import builders
from tests.builders import collect, edit, prism, square
from tests.real_data import unpacked

HEIGHTS = range(0, 30, 3)


def ramp(x, y, z):
    return 2 * x + 6 * y + 10 * z


def only_series(folder):
    (series,) = collect(folder).series.values()
    series.check_geometry()
    return series


def assert_is_ramp(folder, heights=HEIGHTS):
    volume = read_ct(only_series(folder))
    assert volume.grid.z.tolist() == list(heights)
    assert np.array_equal(volume.numpy(), ramp(*volume.grid.points().unbind(-1)))


@pytest.mark.parametrize("position", builders.POSITIONS)
def test_every_patient_position_reads_into_patient_coordinates(tmp_path, position):
    builders.ct(tmp_path, ramp, HEIGHTS[::-1], position)
    assert_is_ramp(tmp_path)


def test_uneven_spacing_comes_from_the_positions_and_not_the_thickness(tmp_path):
    builders.ct(tmp_path, ramp, [0, 3, 6, 12, 18], SliceThickness=2)
    assert_is_ramp(tmp_path, [0, 3, 6, 12, 18])


@pytest.mark.parametrize("lost", [[2], [5], [9], [4, 5], [3, 4, 5, 6]])
def test_missing_slices_are_told_from_uneven_spacing(tmp_path, lost):
    builders.ct(tmp_path, ramp, HEIGHTS)
    for number in lost:
        (tmp_path / f"{number:03d}.dcm").unlink()
    with pytest.raises(Refusal, match=f"missing between z = {3 * lost[0] - 6}.0 and {3 * lost[-1]}.0 mm"):
        only_series(tmp_path)


@pytest.mark.parametrize(
    "oddity", [{"ImagePositionPatient": None}, {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}]
)
def test_an_image_that_is_no_slice_is_left_out_alone(tmp_path, oddity):
    builders.ct(tmp_path, ramp, HEIGHTS)
    edit(shutil.copy(tmp_path / "005.dcm", tmp_path / "odd.dcm"), SOPInstanceUID=uid.generate_uid(), **oddity)
    assert_is_ramp(tmp_path)


def test_each_slice_has_its_own_rescale(tmp_path):
    builders.ct(tmp_path, ramp, HEIGHTS, RescaleIntercept=-8192)
    stored = pydicom.dcmread(tmp_path / "004.dcm").pixel_array
    edit(tmp_path / "004.dcm", PixelData=(2 * stored).tobytes(), RescaleSlope=0.5)
    assert_is_ramp(tmp_path)


def test_padding_is_air(tmp_path):
    builders.ct(tmp_path, lambda x, y, z: np.where(x > 0, 3000, 40), HEIGHTS, PixelPaddingValue=4024)
    assert np.unique(read_ct(only_series(tmp_path)).numpy()).tolist() == [-1024, 40]


def test_files_without_preamble_or_suffix_are_read_from_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "export", "w") as archive:
        archive.writestr("notes.txt", "not DICOM")
        for number, dataset in enumerate(builders.ct(tmp_path / "ct", ramp, HEIGHTS)):
            del dataset.file_meta
            dataset.save_as(tmp_path / "bare", implicit_vr=True)
            archive.write(tmp_path / "bare", f"../../escape/{number}")
    assert_is_ramp(tmp_path / "export")
    assert not (tmp_path.parent / "escape").exists()


def test_a_tilted_ct_is_refused(tmp_path):
    builders.ct(tmp_path, ramp, HEIGHTS, ImageOrientationPatient=[1, 0, 0, 0, 0.9848, -0.1736])
    with pytest.raises(Refusal, match="tilted"):
        only_series(tmp_path)


@pytest.mark.parametrize(
    ("description", "phase"),
    [
        ("T=30%", 30),
        ("T=50%,PR=44% -> 54%,AR(cm)=1.15 -> 1.53", 50),
        ("Gated, 40.0%A", 40),
        ("0% Ex", 50),
        ("100% In", 100),
        ("Thorax ASIR 40%", None),
        ("CT", None),
    ],
)
def test_a_gated_series_gives_its_phase(tmp_path, description, phase):
    builders.ct(tmp_path, ramp, [0, 3], SeriesDescription=description)
    assert only_series(tmp_path).phase_percent == pytest.approx(phase)


@pytest.mark.parametrize(
    ("model", "station", "is_cbct"),
    [("Halcyon - PVA", "", True), ("Elekta XVI", "", True), ("Brilliance", "", False), ("Brilliance", "LINAC2", True)],
)
def test_a_cbct_is_told_by_its_model_or_by_the_site(tmp_path, model, station, is_cbct):
    builders.ct(tmp_path, ramp, [0, 3], ManufacturerModelName=model, StationName=station)
    assert bool(collect(tmp_path, cbct_sources=["LINAC2"]).cbcts()) == is_cbct


@pytest.mark.parametrize(("encoding", "name"), [("ISO_IR 100", "Rückenmark"), ("ISO_IR 192", "脊髄")])
def test_names_keep_their_letters(tmp_path, encoding, name):
    builders.structure_set(tmp_path / "s.dcm", [(name, prism(square(5), [0, 3]))], SpecificCharacterSet=encoding)
    (structure,) = read_structures(*collect(tmp_path).structure_sets())
    assert structure.name == name


def test_a_reg_maps_its_source_to_the_registered_frame(course):
    frame = course.add_cbct()[0].FrameOfReferenceUID
    (header,) = collect(course.folder).of_kind("REG")
    assert read_match(header, frame, builders.FRAME).matrix[:3, 3].tolist() == [7, -4, 5]
    assert read_match(header, builders.FRAME, frame).matrix[:3, 3].tolist() == [-7, 4, -5]


def test_a_reg_that_scales_is_no_couch_match(course):
    cbct = course.add_cbct(matched=False)
    builders.registration(course.folder / "reg.dcm", course.ct, cbct, np.diag([1.1, 1, 1, 1]))
    with pytest.raises(Refusal, match="not rigid"):
        read_match(*collect(course.folder).of_kind("REG"), builders.FRAME, cbct[0].FrameOfReferenceUID)


def test_a_real_ct_with_uneven_spacing_is_whole():
    collection = collect(unpacked("prostate"))
    ct = collection.series_of(collection.structure_sets()[0])
    ct.check_geometry()
    assert set(np.diff(read_ct(ct).grid.z).round()) >= {5, 7}
