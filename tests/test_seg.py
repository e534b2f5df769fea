import highdicom
import numpy as np
import pydicom
import pytest
from skimage.color import rgb2lab

from dicomnode.dicom.seg import write_probabilities
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from tests import builders
from tests.builders import FRAME, collect, edit
from tests.validators import our_errors

UNEVEN = [0, 3, 6, 12, 18, 21]
KINDS = "ORGAN", "PTV", "EXTERNAL", "AVOIDANCE", "CAVITY", "", "UNHEARD_OF"


def ramp(x, y, z):
    return 0.3 + 0.01 * x + 0.02 * y + 0.015 * z


def box(name, heights, **attributes):
    """The ramp on 4 mm voxels, whose faces are at x = -4.5 and 19.5, and y = -10.5 and 5.5."""
    grid = Grid(np.arange(-2.5, 18, 4), np.arange(-8.5, 4, 4), np.array(heights, float), FRAME)
    return Structure(name, FRAME, **attributes), Volume(ramp(*grid.points().unbind(-1)), grid)


def written(folder, maps, key="key", name="seg"):
    (series,) = collect(folder / "ct").cts()
    write_probabilities(iter(maps), series, key, "PROBABILITY", 5004).save_as(folder / name, enforce_file_format=True)
    return folder / name


@pytest.mark.parametrize("position", builders.POSITIONS)
def test_each_map_lies_where_it_was_on_the_pixels_of_its_slices(tmp_path, position):
    slices = builders.ct(tmp_path / "ct", builders.limb, UNEVEN, position, size=(23, 31))
    spans = [12, 18], [3]
    path = written(tmp_path, [box("A", spans[0]), box("B", spans[1])])
    ours = highdicom.seg.segread(path)
    assert ours.NumberOfFrames == 3
    uids = [image.SOPInstanceUID for image in slices]
    found = ours.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    for image, frames in zip(slices, found, strict=True):
        pixels = np.stack(np.meshgrid(range(31), range(23)), -1).reshape(-1, 2)
        x, y, z = highdicom.spatial.PixelToReferenceTransformer.for_image(image)(pixels).T
        inside = (abs(x - 7.5) <= 12) & (abs(y + 2.5) <= 8)
        for frame, span in zip(frames.reshape(-1, 2).T, spans, strict=True):
            expected = ramp(x.clip(-2.5, 17.5), y.clip(-8.5, 3.5), z) * (inside & np.isin(z, span))
            assert frame == pytest.approx(expected, abs=0.51 / 255)

    shared = ours.SharedFunctionalGroupsSequence[0]
    assert shared.PlaneOrientationSequence[0].ImageOrientationPatient == slices[0].ImageOrientationPatient
    assert shared.PixelMeasuresSequence[0].PixelSpacing == [3, 2]
    for groups in ours.PerFrameFunctionalGroupsSequence:
        source = slices[uids.index(groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID)]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == source.ImagePositionPatient


def test_it_is_valid_whatever_the_slices_lack_and_a_rerun_gives_the_same_bytes(tmp_path):
    builders.ct(tmp_path / "ct", builders.limb, [0, 6, 12, 18], SliceThickness=2, PatientID="", PatientSex="U")
    maps = [box("Tumour", [6, 12], kind="GTV", colour=(255, 0, 0))]
    first, again, other = (written(tmp_path, maps, key, name) for key, name in ("a1", "a2", "b3"))
    assert first.read_bytes() == again.read_bytes()
    assert not [line for line in our_errors(first, tmp_path / "ct/001.dcm") if "Patient's Sex" not in line]
    ours = pydicom.dcmread(first)
    assert ours.SOPInstanceUID != pydicom.dcmread(other).SOPInstanceUID
    assert (ours.Manufacturer, ours.SegmentationFractionalType) == ("dicomnode", "PROBABILITY")
    assert ours.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SliceThickness == 6
    assert ours.SegmentSequence[0].SegmentedPropertyTypeCodeSequence[0].CodeMeaning == "GTV"
    lab = np.array(ours.SegmentSequence[0].RecommendedDisplayCIELabValue) / 65535 * [100, 255, 255] - [0, 128, 128]
    assert lab == pytest.approx(rgb2lab(np.array([1.0, 0, 0])), abs=4)


@pytest.mark.parametrize(
    ("character_set", "patient", "roi"),
    [
        (None, "Plain^Name", "Rückenmark"),
        ("ISO_IR 100", "Müller^Jörg", "Rückenmark"),
        ("ISO_IR 100", "Müller^Jörg", "脊髄"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎", "脊髄"),
    ],
)
def test_odd_long_and_repeated_names_survive(tmp_path, character_set, patient, roi):
    builders.ct(tmp_path / "ct", builders.limb, [0, 3, 6])
    edit(tmp_path / "ct", **{"SpecificCharacterSet": character_set} if character_set else {}, PatientName=patient)
    names = [roi, roi, "L\\R", "", "x" * 70, "x" * 71, roi * 8]
    path = written(tmp_path, [box(name, [3], kind=kind) for name, kind in zip(names, KINDS, strict=True)])
    ours = pydicom.dcmread(path)
    assert ours.PatientName == patient
    labels = [segment.SegmentLabel for segment in ours.SegmentSequence]
    assert labels[:6] == [roi, f"{roi}_2", "L/R", "ROI", "x" * 60, "x" * 60 + "_2"]
    assert [s.get("SegmentDescription", s.SegmentLabel) for s in ours.SegmentSequence[4:]] == names[4:]
    assert our_errors(path, tmp_path / "ct/001.dcm") == []


def test_a_map_too_faint_for_8_bits_is_empty(tmp_path):
    builders.ct(tmp_path / "ct", builders.limb, [0, 3, 6])
    structure, probability = box("Faint", [3])
    path = written(tmp_path, [(structure, Volume(probability.values / 1000, probability.grid))])
    assert not highdicom.seg.segread(path).pixel_array.any()
