"""Small files that claim to be huge. `python -m tests.test_limits FOLDER` runs `inspect` on them, under a cap."""

import contextlib
import io
import json
import logging
import os
import re
import resource
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

from pydicom import uid
from pynetdicom import _config
from pynetdicom.events import Event

from dicomnode.cli.examine import inspect
from dicomnode.dicom import limits
from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.header import read_header
from dicomnode.dicom.series import Series
from dicomnode.errors import Refusal
from dicomnode.pipelines.image_files import read_image
from tests import builders
from tests.builders import edit, item
from tests.encodings import compress, convert, element, listening, meta_and_body, meta_for, nested, relabel, sequence
from tests.real_data import ROOT
from tests.test_dicom_reading import only_series, ramp
from tests.test_inputs import zipped

MORE_BYTES, MORE_SECONDS = 400 * 2**20, 40
PUBLIC, PRIVATE, ROI_CONTOURS, CONTOURS, CONTOUR_DATA = 0x300A00B0, 0x30091001, 0x30060039, 0x30060040, 0x30060050


def deflated_zeros(start, mebibytes):
    packer = zlib.compressobj(wbits=-15)
    first, each = (packer.compress(part) + packer.flush(zlib.Z_FULL_FLUSH) for part in (start, bytes(2**20)))
    return first + each * mebibytes + packer.flush()


def claiming(size, count):
    """A zip whose directory gives each member that size."""
    content = bytearray(zipped({f"{number}.dcm": bytes(200) for number in range(count)}))
    for entry in list(re.finditer(b"PK\1\2", content)):
        struct.pack_into("<L", content, entry.start() + 24, size)
    return content


def write_inputs(folder):
    """Returns what each file's refusal must say."""
    plan = builders.save(folder / "plan", uid.RTPlanStorage, "RTPLAN", {})
    meta, body = meta_and_body(folder / "plan")
    (folder / "plan").unlink()
    one = zipped({"a": ""}, zipfile.ZIP_STORED)
    entry, end = one.index(b"PK\1\2"), one.index(b"PK\5\6")
    directory = one[entry:end] * 1_000_000
    deep = zipped({"plan.dcm": meta + body})
    for _ in range(limits.ZIP_NESTING.most):
        deep = zipped({"inner.zip": deep})

    def contours(data, count):
        return meta + body + sequence(ROI_CONTOURS, [sequence(CONTOURS, [element(CONTOUR_DATA, data)] * count)])

    written = {
        "defined": (meta + body + nested(PUBLIC, 50_000, True), limits.NESTING),
        "undefined": (meta + body + nested(PUBLIC, 50_000, False), limits.NESTING),
        "private": (meta + body + nested(PRIVATE, 50_000, False), limits.NESTING),
        "items": (meta + body + element(PUBLIC, element(0xFFFEE000) * 3_000_001), limits.ELEMENTS),
        "rois": (meta + body + sequence(0x30060020, [element(0x30060022, b"1 ")] * 2001), limits.ROIS),
        "contours": (contours(b"0\\0\\0 ", 250_001), limits.CONTOURS),
        "points": (contours(b"0\\" * 3_000_000, 21), limits.POINTS),
        "deflated": (meta_for(uid.DeflatedExplicitVRLittleEndian) + deflated_zeros(body, 20_000), limits.INFLATED),
        "members": (
            one[:entry] + directory + one[end : end + 12] + struct.pack("<LLH", len(directory), entry, 0),
            limits.MEMBERS,
        ),
        "unzipped": (claiming(2**31, 17), limits.UNZIPPED),
        "expansion": (claiming(2**30, 2), limits.EXPANSION),
        "zips": (deep, limits.ZIP_NESTING),
        "object": (meta + body, limits.OBJECT),
        "a.mha": (
            b"NDims = 3\nDimSize = 2000 2000 2000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n",
            limits.IMAGE,
        ),
        "a.nrrd": (
            b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2000 2000 2000\nencoding: gzip\n\n\x1f\x8b",
            limits.IMAGE,
        ),
        "a.nii": (
            struct.pack("<i36x8h14x2h2x8ff232x4s4x", 348, 3, *[2000] * 3, *[1] * 4, 4, 16, *[1] * 8, 352, b"n+1"),
            limits.IMAGE,
        ),
    }
    expected = {}
    for name, (content, expected[name]) in written.items():
        (folder / name).write_bytes(content)
    os.truncate(folder / "object", 3 * 2**30)  # sparse

    for name, size, expected[name] in (
        ("dose", (1000, 1000, 1000), limits.DOSE),
        ("frames", (10**9, 1, 1), limits.FRAMES),
        ("pixels", (1, 65535, 65535), limits.PIXELS),
        ("hollow", (500, 500, 500), "but holds 10,560 bytes"),
        ("hollow rle", (500, 500, 500), "not of the size that the header gives"),
    ):
        builders.dose(folder / name, builders.slope, [0, 3], plan)
        if "rle" in name:
            relabel(folder / name, uid.RLELossless, [bytes(100)] * 500)
        edit(folder / name, **dict(zip(("NumberOfFrames", "Rows", "Columns"), size, strict=True)))
    for name, syntax, own, huge in (
        ("jpeg-ls", uid.JPEGLSLossless, struct.pack(">2H", 32, 34), b"\xff\xf0" * 2),
        ("jpeg 2000", uid.JPEG2000Lossless, struct.pack(">2L", 34, 32), b"\0\0\xff\xf0" * 2),
    ):
        builders.ct(folder, ramp, [0], size=(32, 34))
        compress(path := (folder / "001.dcm").rename(folder / name), syntax)
        path.write_bytes(path.read_bytes().replace(own, huge, 1))
        expected[name] = limits.PIXELS
    grid = item(DeformableRegistrationGridSequence=[item(GridDimensions=[2**31] * 3)])
    builders.save(folder / "reg", uid.SpatialRegistrationStorage, "REG", {"DeformableRegistrationSequence": [grid]})
    builders.ct(folder / "series", ramp, range(33), size=(2, 2))
    runs = struct.pack("<16L", 2, 64, 64 + 2**18, *[0] * 13) + b"\x81\0" * 2**18
    for path in (folder / "series").iterdir():
        relabel(path, uid.RLELossless, [runs])
    edit(folder / "series", Rows=4096, Columns=4096)
    return expected | {"reg": limits.DEFORMATION, "series": limits.IMAGE}


def refusals_under_a_cap(folder):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MORE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + MORE_SECONDS,) * 2)
    said = {}
    for path in folder.iterdir():
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                read_image(path, "") if path.suffix else read_ct(only_series(path)) if path.is_dir() else inspect(
                    [path]
                )
        except Refusal as refusal:
            said[path.name] = str(refusal)
    return said


def test_past_each_limit_comes_a_refusal_that_names_it_in_little_memory_and_time(tmp_path):
    expected = write_inputs(tmp_path)
    run = subprocess.run([sys.executable, "-m", __name__, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    said = json.loads(run.stdout)
    assert {name: said.get(name) for name, limit in expected.items() if str(limit) not in said.get(name, "")} == {}
    for name, limit in expected.items():
        assert isinstance(limit, str) or said[name].endswith(f"past the limit of {limit}. {limit.remedy}")
    assert set(expected.values()) >= {limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)}


def test_what_clinics_bring_is_within_the_limits(tmp_path):
    builders.ct(tmp_path, ramp, [0])
    edit(tmp_path / "001.dcm", Rows=512, Columns=512, PixelData=bytes(2**19))
    (header,) = builders.collect(tmp_path).of_kind("CT")
    Series((header,) * 1500, (), False).check_pixels()

    builders.dose(tmp_path / "dose", builders.slope, [0, 3])
    edit(tmp_path / "dose", Rows=400, Columns=400, NumberOfFrames=130, PixelData=bytes(400 * 400 * 130 * 4))
    rois = [(f"ROI {number}", builders.prism(builders.square(5), [0])) for number in range(400)]
    builders.structure_set(tmp_path / "rois", rois)
    drawn = sequence(CONTOURS, [element(CONTOUR_DATA, b"0\\" * 30_000)])
    contours = sequence(ROI_CONTOURS, [drawn] * 400) + nested(PUBLIC, limits.NESTING.most, False)
    for content in ((tmp_path / "dose").read_bytes(), (tmp_path / "rois").read_bytes() + contours):
        assert read_header(content, tmp_path).damage == ""


def test_the_node_refuses_what_is_past_a_limit_says_why_and_lives_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)  # sends the file's bytes as they are
    monkeypatch.setattr(limits, "OBJECT", limits.OBJECT._replace(most=3 * 2**20))
    gathered, encoded = [], Event.encoded_dataset
    monkeypatch.setattr(Event, "encoded_dataset", lambda e: gathered.append(e.request.DataSet.tell()) or encoded(e))
    files = [tmp_path / name for name in ("large", "deep", "deflated", "sound")]
    for path in files:
        builders.dose(path, builders.slope, [0, 3])
    edit(files[0], PixelData=bytes(20 * 2**20))
    files[1].write_bytes(files[1].read_bytes() + nested(0x7FE11001, 5000, False))
    convert(files[2], "dcmconv", "+td")
    meta, body = meta_and_body(files[2])
    files[2].write_bytes(meta + deflated_zeros(zlib.decompress(body, -15), 1100))
    with listening(tmp_path / "node") as node, caplog.at_level(logging.WARNING):
        responses = node.send(*files)
        held = [case for case in node.cases() if not case["pipeline"]]
    assert [response.Status for response in responses] == [0xC000] * 3 + [0]
    assert max(gathered) <= 4 * 2**20
    assert {(case["state"], case["patient_id"]) for case in held} == {("held", builders.PATIENT_ID)}
    for response, limit in zip(responses, (limits.OBJECT, limits.NESTING, limits.INFLATED), strict=False):
        assert f"limit of {limit}"[:30] in response.ErrorComment
        assert str(limit) in caplog.text
        assert sum(f"{limit}. {limit.remedy}" in case["reason"] for case in held) == 1
    assert builders.PATIENT_ID not in caplog.text


if __name__ == "__main__":
    print(json.dumps(refusals_under_a_cap(Path(sys.argv[1]))))
