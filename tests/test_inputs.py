"""Folders, zips and stray files, and that nothing in a file decides where we read or write."""

import io
import subprocess
import zipfile

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

from dicomnode.dicom.ct import read_ct, write_ct
from dicomnode.dicom.inputs import read_inputs
from dicomnode.errors import Refusal
from dicomnode.pipelines.image_files import read_image
from dicomnode.pipelines.staging import save_object
from tests import builders
from tests.encodings import convert, listening
from tests.real_data import program
from tests.test_dicom_reading import HEIGHTS, assert_is_ramp, only_series, ramp


def zipped(members, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def test_a_dicomdir_stands_for_its_folder_also_in_a_zip_in_a_zip_among_strays(cli, tmp_path):
    disc = tmp_path / "disc"
    builders.ct(disc / "CT", ramp, HEIGHTS)
    convert(disc, "dcmconv", "+te")
    for path in disc.glob("CT/*"):
        path.rename(path.with_suffix(""))
    subprocess.run([program("dcmmkdir"), "--quiet", "+I", "+r", "CT"], cwd=disc, check=True)
    assert_is_ramp(disc / "DICOMDIR")

    sheet = zipped({"[Content_Types].xml": "<Types/>", "xl/workbook.xml": "<workbook/>"})
    strays = {"goals.xlsx": sheet[:-9], "viewer.jar": sheet, "__MACOSX/a.dcm": b"\0\5\x16\7", "._b.dcm": b"\0\5\x16\7"}
    strays["table.bin"] = b"\x08\0\1\0\xff\xff\xff\xff" * 20
    inner = zipped({str(path.relative_to(disc)): path.read_bytes() for path in disc.rglob("*") if path.is_file()})
    (tmp_path / "export").write_bytes(zipped({"disc.zip": inner, **strays}, zipfile.ZIP_LZMA))
    assert_is_ramp(tmp_path / "export")
    found = cli("inspect", tmp_path / "export", "--json").json
    assert {name.split(" in ")[0] for name in found["not_dicom"]} == {"DICOMDIR", *strays}
    assert found["objects"][0]["files"][0] == f"CT/001 in disc.zip in {tmp_path}/export"
    assert "only lists other files" in found["recognised"][f"DICOMDIR in disc.zip in {tmp_path}/export"]


def encrypted(content):
    at = content.index(b"PK\1\2") + 8
    return content[:at] + b"\1" + content[at + 1 :]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encrypted(zipped({"a": "secret"})), "is encrypted"),
        (zipped({"a": "text"}, zipfile.ZIP_BZIP2), "bzip2"),
        (zipped({"a": "text"})[:-30], "cannot be unzipped"),
    ],
    ids=["encrypted", "bzip2", "truncated"],
)
def test_a_zip_that_cannot_be_opened_is_never_passed_over(cli, course, content, cause):
    (course.folder / "cbcts.zip").write_bytes(zipped({"day 1.zip": content}))
    refusal = cli("dvh", course.folder).refusal
    assert cause in refusal
    assert "day 1.zip in" in refusal


@pytest.mark.filterwarnings("ignore:.*VR (UI|CS)")
def test_no_uid_or_name_from_a_file_becomes_a_path(tmp_path):
    home, climbing = tmp_path / "a/b/c", "../../escaped"
    named = dict.fromkeys(("PatientID", "PatientName", "SeriesDescription", "Modality"), climbing)
    named |= dict.fromkeys(("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"), climbing)
    builders.ct(home / "in", ramp, [0, 3], **named)
    files = sorted((home / "in").iterdir())
    for number, path in enumerate(files):
        builders.edit(path, SOPInstanceUID=f"{climbing}{number}")
    members = {f"{climbing}.dcm": files[0].read_bytes(), f"{tmp_path}/escaped.dcm": files[1].read_bytes()}
    (home / "in.zip").write_bytes(zipped(members))
    index = {"DirectoryRecordSequence": [builders.item(ReferencedFileID=["..", "in", "001.dcm"])]}
    builders.save(home / "disc/DICOMDIR", uid.MediaStorageDirectoryStorage, "", index)

    with pytest.raises(Refusal, match="Not DICOM"):
        read_inputs([home / "disc/DICOMDIR"], home)
    series = only_series(home / "in.zip")
    save_object(write_ct(read_ct(series), series, "key", climbing, 1, ""), home / "out")
    with listening(home / "node") as node:
        assert [response.Status for response in node.send(*files)] == [0, 0]
        node.cases()
    everything = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.is_relative_to(home) and "escaped" not in path.name for path in everything)
    assert len(list(home.glob("node/objects/*/*"))) == len(list(home.glob("out/CT_1/2.25.*"))) == 2


VOXELS = np.arange(24 * 50, dtype="i2").reshape(20, 6, 10)


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_an_image_header_may_name_only_a_data_file_in_its_own_folder(tmp_path, suffix):
    header = tmp_path / f"in/image{suffix}"
    header.parent.mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), header)
    assert np.array_equal(read_image(header, "frame").numpy(), VOXELS)
    original, outside = header.read_text(), (tmp_path / "in/image.raw").rename(tmp_path / "image.raw")
    for name in ("../image.raw", str(outside), f"LIST 3D\n{outside}", "%s%s 1 20 1"):
        header.write_text(original.replace("image.raw", name))
        with pytest.raises(Refusal, match="outside its folder"):
            read_image(header, "frame")


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_an_image_file_is_read_whole_or_refused(tmp_path, suffix, compressed):
    path = tmp_path / f"image{suffix}"
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), path, compressed)
    assert np.array_equal(read_image(path, "frame").numpy(), VOXELS)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(Refusal, match="cannot be read as an image"):
        read_image(path, "frame")
