"""Transfer syntaxes, file layouts and character sets. DCMTK writes them wherever it can."""

import base64
import shutil

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pynetdicom import _config

from dicomnode.dicom.ct import read_ct, write_ct
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.pixels import stored_values
from dicomnode.dicom.rtdose import read_dose
from dicomnode.dicom.rtstruct import read_structures, write_structures
from dicomnode.dicom.values import floats, items, text
from dicomnode.errors import Refusal
from dicomnode.pipelines.staging import save_object
from tests import builders
from tests.builders import collect, edit, item, prism, square
from tests.encodings import compress, convert, element, listening, meta_and_body, meta_for, relabel
from tests.real_data import unpacked
from tests.test_dicom_reading import assert_is_ramp, only_series, ramp

HEIGHTS = [0, 3]
DCMTK = {
    uid.ExplicitVRBigEndian: ("dcmconv", "+tb"),
    uid.DeflatedExplicitVRLittleEndian: ("dcmconv", "+td"),
    uid.RLELossless: ("dcmcrle",),
    uid.JPEGLosslessSV1: ("dcmcjpeg",),
    uid.JPEGLossless: ("dcmcjpeg", "+el"),
    uid.JPEGLSLossless: ("dcmcjpls",),
}
LOSSLESS = [*DCMTK, uid.JPEG2000Lossless]
# 100 * row + 7 * column - 300 on 8 x 8 signed pixels, reversibly, from OpenJPH 0.26.3.
HTJ2K = base64.b64decode(
    "/0//UQApQAAAAAAIAAAACAAAAAAAAAAAAAAACAAAAAgAAAAAAAAAAAABjwEB/1AACAACAAAACv9SAAwAAgABAAUEBEAB/1wAEyCIkJCQkJCQkJCQ"
    "kJCQiIiI/2QAFwABT3BlbkpQSCBWZXIgMC4yNi4zLv+QAAoAAAAAAFMAAf+TwAAl7wCHdAAAAMAAEsAAEoD+AAd0AI4CB3QAwAASwAATAO4AwnQA"
    "wIEAY1QAwAAngABVACT5oKdCdQDGRqPxwCEB7LYA/9k="
)


def transcode(path, syntax):
    convert(path, *DCMTK[syntax]) if syntax in DCMTK else compress(path, syntax)
    assert pydicom.dcmread(next(path.iterdir()) if path.is_dir() else path).file_meta.TransferSyntaxUID == syntax


def hill(x, y, z):
    return 60 * np.exp(-(x**2 + (y - 5) ** 2 + z**2) / 900)


def dose_in(folder, bits=32, gray=hill):
    dose = builders.dose(folder / "dose.dcm", gray, HEIGHTS, size=(32, 34))
    if bits == 16:
        sizes = {"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "DoseGridScaling": 1e-3}
        edit(folder / "dose.dcm", PixelData=(dose.pixel_array // 100).astype("<u2").tobytes(), **sizes)
    return folder / "dose.dcm"


def assert_is_dose(path, gray=hill):
    dose = read_dose(collect(path).of_kind("RTDOSE"))
    assert dose.numpy() == pytest.approx(gray(*np.moveaxis(dose.grid.points().numpy(), -1, 0)), abs=1.1e-3)


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_a_lossless_syntax_gives_the_same_ct_and_dose_and_is_no_other_content(tmp_path, syntax):
    builders.ct(tmp_path / "a/ct", ramp, HEIGHTS, size=(32, 34), RescaleIntercept=0)
    dose_in(tmp_path / "a", 16)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    transcode(tmp_path / "a/ct", syntax)
    transcode(tmp_path / "a/dose.dcm", syntax)
    assert_is_ramp(tmp_path / "a/ct", HEIGHTS)
    assert_is_dose(tmp_path / "a/dose.dcm")
    both = collect(tmp_path / "a", tmp_path / "b")
    assert (len(both.by_uid), both.conflicts, only_series(tmp_path / "a/ct").notes) == (3, set(), [])


@pytest.mark.parametrize("syntax", list(DCMTK)[:3], ids=lambda syntax: syntax.keyword)
def test_a_dose_of_32_bits_from_dcmtk_is_the_same(tmp_path, syntax):
    transcode(dose_in(tmp_path), syntax)
    assert_is_dose(tmp_path / "dose.dcm")


def with_all_four_bytes_swapped(path):
    pixels = pydicom.dcmread(path).pixel_array
    convert(path, "dcmconv", "+tb")
    edit(path, PixelData=pixels.astype(">u4").tobytes())
    return path


def test_a_big_endian_dose_in_the_other_word_order_is_told_by_its_values_or_refused(tmp_path):
    assert_is_dose(with_all_four_bytes_swapped(dose_in(tmp_path)))
    with pytest.raises(Refusal, match="word order"):
        assert_is_dose(with_all_four_bytes_swapped(dose_in(tmp_path, gray=lambda x, y, z: 2.0 * (x > 0))))


@pytest.mark.parametrize("option", ["+ti", "+te", "+tb"])
def test_a_vector_grid_has_the_same_floats_in_either_byte_order(tmp_path, option):
    vectors = np.float32([1.5, -2.25, 1e-3])
    entry = item(DeformableRegistrationGridSequence=[item(VectorGridData=vectors.tobytes())])
    path = tmp_path / "reg.dcm"
    builders.save(path, uid.DeformableSpatialRegistrationStorage, "REG", {"DeformableRegistrationSequence": [entry]})
    convert(path, "dcmconv", option)
    (grid,) = items(parse(path), "DeformableRegistrationSequence", "DeformableRegistrationGridSequence")
    assert floats(grid, "VectorGridData").tolist() == vectors.tolist()


def test_high_throughput_jpeg_2000_is_decoded(tmp_path):
    builders.ct(tmp_path, ramp, [0], size=(8, 8))
    relabel(tmp_path / "001.dcm", uid.HTJ2KLossless, [HTJ2K])
    (header,) = collect(tmp_path).of_kind("CT")
    assert np.array_equal(stored_values(parse(header.path), ""), 100 * np.c_[:8] + 7 * np.r_[:8] - 300)


def test_a_scanners_jpeg_2000_slice_is_its_uncompressed_twin():
    odd = unpacked("vendors") / "odd"
    both = collect(odd / "ct_jpeg2000.dcm", odd / "ct_jpeg2000_uncompressed.dcm")
    assert (len(both.by_uid), both.conflicts) == (1, set())


@pytest.mark.parametrize("decompressed", [False, True])
def test_lossy_compression_is_noted_for_a_ct_and_refused_for_a_dose(cli, tmp_path, decompressed):
    slices = builders.ct(tmp_path / "ct", ramp, HEIGHTS)
    builders.structure_set(tmp_path / "rois.dcm", [("Cube", prism(square(5), HEIGHTS))], slices)

    def degrade(path):
        edit(path, LossyImageCompression="01") if decompressed else compress(path, uid.JPEGLSNearLossless, jls_error=2)

    degrade(tmp_path / "ct")
    dose_in(tmp_path, 16)
    assert "lossy compression" in " ".join(cli("dvh", tmp_path, "--json").json["notes"])
    series = only_series(tmp_path / "ct")
    assert builders.images_of(write_ct(read_ct(series), series, "key", "label", 1, ""))[0].LossyImageCompression == "01"
    degrade(tmp_path / "dose.dcm")
    assert "lossy compression" in cli("dvh", tmp_path).refusal
    assert sum("lossy compression" in row["about"] for row in cli("inspect", tmp_path, "--json").json["objects"]) == 2


def test_a_syntax_without_a_decoder_is_refused_by_name(cli, tmp_path):
    builders.ct(tmp_path / "ct", ramp, HEIGHTS)
    convert(tmp_path / "ct", "dcmcjpeg", "+ee", "+un")
    found = cli("inspect", tmp_path, "--json").json
    refusal = cli("synthesize", tmp_path / "ct", "--out", tmp_path / "out").refusal
    for said in (found["objects"][0]["about"], found["cases"][0]["reason"], refusal):
        assert "JPEG Extended" in said


def test_damaged_compressed_pixels_are_refused(tmp_path):
    builders.ct(tmp_path, ramp, HEIGHTS)
    compress(tmp_path, uid.JPEGLSLossless)
    (frame,) = pydicom.encaps.generate_frames(pydicom.dcmread(tmp_path / "001.dcm").PixelData, number_of_frames=1)
    for damaged in (bytes(64), frame[:40]):
        relabel(tmp_path / "001.dcm", uid.JPEGLSLossless, [damaged])
        with pytest.raises(Refusal, match="damaged or cannot be decoded"):
            read_ct(only_series(tmp_path))


@pytest.mark.parametrize(("sound", "damaged"), [(b"JFIF\0\1", b"JFIF\0\7"), (b"\xff\xc4\0", b"\xff\0\0")])
def test_a_jpeg_stream_on_which_gdcm_would_end_the_process_never_reaches_it(cli, tmp_path, sound, damaged):
    transcode(path := dose_in(tmp_path, 16), uid.JPEGLosslessSV1)
    path.write_bytes(path.read_bytes().replace(sound, damaged, 1))
    assert "pixels are damaged" in cli("inspect", path).refusal


def test_a_decimal_comma_in_a_dose_is_named(cli, tmp_path):
    path = dose_in(tmp_path, 16)
    path.write_bytes(path.read_bytes().replace(b"0.001", b"0,001"))
    assert "DoseGridScaling is not made of numbers" in cli("dvh", path).refusal


LAYOUTS = {
    "bare": lambda meta: b"",
    "meta alone": lambda meta: meta[132:],
    "prefix without preamble": lambda meta: meta[128:],
    "preamble alone": lambda meta: meta[:132],
    "claims implicit": lambda meta: meta_for(uid.ImplicitVRLittleEndian),
    "claims explicit": lambda meta: meta_for(uid.ExplicitVRLittleEndian),
    "claims big endian": lambda meta: meta_for(uid.ExplicitVRBigEndian),
}


@pytest.mark.parametrize("options", [("+ti",), ("+ti", "+g"), ("+te", "+g", "-e"), ("+tb",)], ids="".join)
def test_a_file_is_read_as_its_bytes_are_whatever_comes_before_them(tmp_path, options):
    convert(dose_in(tmp_path), "dcmconv", *options)
    meta, body = meta_and_body(tmp_path / "dose.dcm")
    for name, before in LAYOUTS.items():
        (tmp_path / name).write_bytes(before(meta) + body)
        assert_is_dose(tmp_path / name)


def test_a_private_element_whose_length_contradicts_its_vr_is_harmless(tmp_path):
    builders.ct(tmp_path / "a", ramp, HEIGHTS)
    convert(tmp_path / "a", "dcmconv", "+te")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    name = b"\x10\0\x10\0PN"
    private = b"\x09\0\x10\0LO\4\0ACME" + b"\x09\0\1\x10FD\2\0ab" + b"\x09\0\2\x10SQ\0\0\4\0\0\0junk"
    for path in (tmp_path / "a").iterdir():
        path.write_bytes(path.read_bytes().replace(name, private + name))
    assert_is_ramp(tmp_path / "a", HEIGHTS)
    assert not collect(tmp_path / "a", tmp_path / "b").conflicts


@pytest.mark.parametrize("points", [8, 5000])
def test_values_that_a_system_turned_into_un_are_read(tmp_path, points):
    polygon, first = builders.circle(20, count=points), tmp_path / "a.dcm"
    builders.structure_set(first, [("Rückenmark", prism(polygon, HEIGHTS))], SpecificCharacterSet="ISO_IR 192")
    # As from a system whose dictionary lacks the RT attributes.
    raw = [element for element in pydicom.dcmread(first).elements() if element.tag.group == 0x3006]
    convert(shutil.copy(first, tmp_path / "b.dcm"), "dcmconv", "+te")
    explicit = (tmp_path / "b.dcm").read_bytes()
    unknown = b"".join(element(e.tag)[:4] + b"UN\0\0" + element(e.tag, e.value)[4:] for e in raw)
    (tmp_path / "c.dcm").write_bytes(explicit[: explicit.index(b"\x06\x30\2\0SH")] + unknown)
    for name in ("b.dcm", "c.dcm"):
        (structure,) = read_structures(*collect(tmp_path / name).structure_sets())
        assert structure.name == "Rückenmark"
        assert structure.planes[1].polygons[0] == pytest.approx(polygon, abs=1e-4)
    assert not collect(first, tmp_path / "b.dcm", tmp_path / "c.dcm").conflicts


# The term as it stands in the file, and a word with its bytes by Python's codecs (PS3.5 H to K).
WORDS = [
    ("", "Müller", "Müller".encode("latin-1")),
    ("ISO_IR 100", "Müller", "Müller".encode("latin-1")),
    ("ISO_IR 101", "Łódź", "Łódź".encode("iso8859-2")),
    ("ISO_IR 126", "Μυελός", "Μυελός".encode("iso8859-7")),
    ("ISO_IR 144", "Лёгкое", "Лёгкое".encode("iso8859-5")),
    ("ISO_IR 192", "脊髄", "脊髄".encode()),
    ("GB18030", "王小東", "王小東".encode("gb18030")),
    ("ISO_IR 13", "ﾔﾏﾀﾞ1", "ﾔﾏﾀﾞ1".encode("shift_jis")),
    ("\\ISO 2022 IR 87", "山田", "山田".encode("iso2022_jp")),
    ("\\ISO 2022 IR 149", "홍길동", b"\x1b$)C" + "홍길동".encode("euc_kr")),
    ("\\ISO 2022 IR 58", "张小东", b"\x1b$)A" + "张小东".encode("gb2312")),
    ("ISO IR 144", "Лёгкое", "Лёгкое".encode("iso8859-5")),
    ("ISO_IR192", "脊髄", "脊髄".encode()),
    ("utf-8", "脊髄", "脊髄".encode()),
    ("\\ISO_2022_IR87", "山田", "山田".encode("iso2022_jp")),
]


@pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom's, on each misspelt term
@pytest.mark.parametrize(("term", "word", "encoded"), WORDS, ids=[row[0] for row in WORDS])
def test_names_are_read_and_written_back_intact_and_ids_match_across_character_sets(tmp_path, term, word, encoded):
    mark = "#" * 20
    named = {"PatientName": mark, "PatientID": mark, "SpecificCharacterSet": "ISO_IR 100"}
    slices = builders.ct(tmp_path / "in", ramp, HEIGHTS, StudyDescription=mark, **named)
    builders.structure_set(tmp_path / "in/rois.dcm", [(mark, prism(square(5), HEIGHTS))], slices, **named)
    convert(tmp_path / "in/rois.dcm", "dcmconv", "-e")  # pydicom decodes sequences of undefined length by another way
    declared = element(0x00080005, term.encode().ljust(20)) if term else b""
    for path in (tmp_path / "in").iterdir():
        content = path.read_bytes().replace(element(0x00080005, b"ISO_IR 100"), declared)
        path.write_bytes(content.replace(mark.encode(), encoded.ljust(20)))
    builders.dose(tmp_path / "in/dose.dcm", hill, HEIGHTS, SpecificCharacterSet="ISO_IR 192", PatientID=word)
    collection = collect(tmp_path / "in")
    assert {header.patient_id for header in collection.by_uid.values()} == {word}

    (series,), structures = collection.cts(), read_structures(*collection.structure_sets())
    image = write_ct(read_ct(series), series, "key", "label", 1, "Atemkurve ±ş")
    rois = write_structures(structures, series.images, parse(series.first.path), "key", "label", 2, "")
    for dataset in (image, rois):
        save_object(dataset, tmp_path / "out")
    image, *_, rois = map(pydicom.dcmread, sorted((tmp_path / "out").rglob("*.dcm")))
    for written in (image, rois):
        assert [text(written, key) for key in ("PatientName", "PatientID", "StudyDescription")] == [word] * 3
    assert (rois.StructureSetROISequence[0].ROIName, image.DerivationDescription) == (word, "Atemkurve ±ş")
    if term in ("ISO_IR 100", "ISO_IR 144", "GB18030", "\\ISO 2022 IR 87", "\\ISO 2022 IR 149"):
        assert text(rois, "SpecificCharacterSet") == term
        assert next((tmp_path / "out").glob("RTSTRUCT*/*")).read_bytes().count(encoded) == 4


def test_the_node_takes_each_syntax_as_it_comes_and_prefers_one_without_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)  # sends the file's bytes as they are
    heights = range(0, 3 * len(LOSSLESS), 3)
    builders.ct(tmp_path / "ct", ramp, heights, size=(32, 34))
    files = sorted((tmp_path / "ct").iterdir())
    for path, syntax in zip(files, LOSSLESS, strict=True):
        transcode(path, syntax)
    with listening(tmp_path / "node") as node:
        assert [response.Status for response in node.send(*files)] == [0] * len(files)
        assert [case["state"] for case in node.cases()] == ["queued"]
        association = node.associate((uid.CTImageStorage, [uid.JPEGExtended12Bit, uid.JPEG2000, uid.RLELossless]))
        assert association.accepted_contexts[0].transfer_syntax == [uid.RLELossless]
        association.release()
    assert_is_ramp(tmp_path / "node/objects", heights)
