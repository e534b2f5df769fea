import shutil

import pytest
from pydicom import uid

from tests import builders
from tests.builders import edit, item
from tests.real_data import unpacked


def test_every_vendors_file_is_named_rightly(cli):
    folder = unpacked("vendors")
    found = cli("inspect", folder, "--json").json
    rows = {name.removeprefix(f"{folder}/"): row for row in found["objects"] for name in row["files"]}
    assert set(rows) == {str(path.relative_to(folder)) for path in folder.rglob("*.dcm")}
    for start, kind, about in [
        ("positions/", "RTDOSE", "no dose grid"),
        ("odd/dose_non_square", "RTDOSE", "it lacks SOPClassUID, SOPInstanceUID, FrameOfReferenceUID"),
        ("odd/ct_enhanced", "CT", "not HU"),
        ("odd/gantry_tilt", "CT", "tilted"),
        ("raystation_proton/RD", "RTDOSE", "another patient ID"),
        ("raystation_proton/ramped", "RTPLAN", "another patient ID"),
        ("monaco_lung/2018CompLung_VMAT_Dose", "RTDOSE", "of RTPLAN 'AVMAT'"),
        ("treatment_records/RZ", "RT Treatment Summary Record Storage", "not used"),
        ("treatment_records/Spatial", "REG", "2D images"),
        ("varian_igrt/treatment_record", "RTRECORD", "setup or imaging only"),
    ]:
        these = {(row["kind"], about in row["about"]) for name, row in rows.items() if name.startswith(start)}
        assert these == {(kind, True)}, start
    assert cli("inspect", folder / "positions", "--json").json["cases"] == []
    alone = cli("inspect", folder / "odd/dose_non_square_pixels.dcm")
    assert (alone.status, "RTDOSE" in alone.out, "truncated" in alone.out) == (0, True, False)


def test_a_truncated_file_alone_is_refused(cli, course):
    path = course.folder / "rtdose.dcm"
    path.write_bytes(path.read_bytes()[:-100])
    assert "truncated" in cli("inspect", path).refusal


def test_an_image_file_is_told_from_other_files(cli, tmp_path):
    (tmp_path / "ct.nii.gz").write_bytes(b"\x1f\x8b")
    assert "which `register` takes" in cli("inspect", tmp_path).refusal


DEFORMED = {"DeformableRegistrationSequence": [item(SourceFrameOfReferenceUID="1.2.9")]}


@pytest.mark.parametrize(
    ("sop_class", "attributes", "about"),
    [
        (uid.RawDataStorage, {}, "Elekta's RPS"),
        (uid.DeformableSpatialRegistrationStorage, DEFORMED, "deformable, of CT"),
        (uid.SpatialRegistrationStorage, DEFORMED, "deformable, of CT"),
    ],
)
def test_a_reg_that_is_not_a_rigid_one_is_named_and_is_no_couch_match(cli, course, sop_class, attributes, about):
    course.add_cbct()
    before = cli("inspect", course.folder, "--json").json["cases"]
    builders.save(course.folder / "other.dcm", sop_class, "REG", attributes)
    found = cli("inspect", course.folder, "--json").json
    (row,) = [row for row in found["objects"] if row["files"] == [f"{course.folder}/other.dcm"]]
    assert row["about"].startswith(about)
    assert found["cases"] == before


def test_a_relative_dose_and_two_contents_of_one_uid_are_pointed_out(cli, course):
    edit(shutil.copy(course.folder / "rtdose.dcm", course.folder / "second.dcm"), DoseUnits="RELATIVE")
    (row,) = [row for row in cli("inspect", course.folder, "--json").json["objects"] if row["kind"] == "RTDOSE"]
    assert len(row["files"]) == 2
    assert "not in gray" in row["about"]
    assert "different contents" in row["about"]
    assert "input/rtdose.dcm and 1 more" in cli("inspect", course.folder).out


def test_a_sheared_stack_is_said_to_be_so(cli, course):
    for number, image in enumerate(course.ct, 1):
        x, y, z = image.ImagePositionPatient
        edit(course.folder / f"ct/{number:03d}.dcm", ImagePositionPatient=[x, y + z / 4, z])
    assert "sheared" in cli("inspect", course.folder, "--json").json["objects"][0]["about"]
