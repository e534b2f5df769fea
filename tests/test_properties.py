"""Seeded property tests of the geometry and of our own parsers."""

import contextlib
import io
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.header import read_header
from dicomnode.dicom.inputs import Inputs, read_inputs
from dicomnode.dicom.layout import Layout
from dicomnode.errors import Refusal
from dicomnode.pipelines.inspection import inspect
from dicomnode.pipelines.settings import Settings
from tests import builders
from tests.encodings import convert, enhanced
from tests.test_inputs import zipped

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom's, on each malformed value
MUTATIONS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=4)


@pytest.mark.parametrize("orientation", builders.POSITIONS.values(), ids=builders.POSITIONS)
@given(
    corner=st.tuples(*[st.floats(-900, 900)] * 3),
    spacing=st.tuples(*[st.floats(0.1, 9)] * 2),
    size=st.tuples(*[st.integers(2, 9)] * 2),
)
def test_each_pixel_lands_where_the_standard_puts_it_and_goes_back(orientation, corner, spacing, size):
    layout = Layout(corner, orientation, spacing, size)
    row, column = np.indices(size)
    # PS3.3 C.7.6.2.1-1
    stored = np.array(
        [corner[k] + orientation[k] * spacing[1] * column + orientation[3 + k] * spacing[0] * row for k in (0, 1)]
    )
    grid = layout.grid(np.array([0.0, 1.0]), "frame")
    assert layout.to_patient(stored) == pytest.approx(np.array(np.meshgrid(grid.x, grid.y)), abs=1e-9)
    assert np.array_equal(layout.to_stored(layout.to_patient(stored)), stored)


@pytest.fixture(scope="module")
def small_course(tmp_path_factory):
    """An object of each kind, linked, in several encodings."""
    folder = tmp_path_factory.mktemp("course")
    ct = builders.ct(folder / "ct", builders.limb, [0, 3], size=(4, 4))
    daily = {"FrameOfReferenceUID": "1.2.9", "ManufacturerModelName": "XVI", "SeriesDate": "20260302"}
    cbct = enhanced(folder / "cbct", builders.ct(folder / "cbct", builders.limb, [0, 3], size=(4, 4), **daily))
    rois = builders.structure_set(folder / "rois.dcm", [("Cube", builders.prism(builders.square(2), [0]))], ct)
    plan = builders.plan(folder / "plan.dcm", rois, 5)
    builders.dose(folder / "dose.dcm", builders.slope, [0, 3], plan, size=(4, 4))
    builders.registration(folder / "reg.dcm", ct, cbct, np.eye(4))
    builders.record(folder / "record.dcm", plan, 1, builders.MONDAY)
    convert(folder / "ct/002.dcm", "dcmcjpls")
    for name, *options in (("rois", "+te", "-e"), ("plan", "+tb"), ("record", "+td"), ("reg", "+ti", "-e")):
        convert(folder / f"{name}.dcm", "dcmconv", *options)
    return sorted(folder.rglob("*.dcm"))


def mutated(content, mutations):
    for share, removed, added in mutations:
        at = int(share * len(content))
        content = content[:at] + added + content[at + removed :]
    return content


@settings(max_examples=300)
@given(data=st.data(), mutations=MUTATIONS)
def test_any_bytes_give_a_header_that_the_catalog_can_store(small_course, data, mutations):
    path = data.draw(st.sampled_from(small_course))
    header = read_header(mutated(path.read_bytes(), mutations), path)
    assert header.damage or (header.uid and header.sop_class)
    json.dumps(asdict(header))


def test_a_file_that_is_cut_anywhere_has_damage_or_lost_only_whole_attributes(small_course):
    for path in small_course:
        content, whole = path.read_bytes(), pydicom.dcmread(path)
        for end in range(len(content) - 2, 0, -13):
            header = read_header(content[:end], path)
            assert header.damage or all(e == whole[e.tag] for e in pydicom.dcmread(io.BytesIO(content[:end])))


@settings(max_examples=150)
@given(mutations=MUTATIONS, method=st.sampled_from([0, 8, 14]))
def test_a_damaged_zip_gives_its_members_unchanged_or_a_refusal(small_course, tmp_path_factory, mutations, method):
    folder, members = tmp_path_factory.mktemp("zip"), [path.read_bytes() for path in small_course[-2:]]
    content = zipped({"a.dcm": members[0], "b.zip": zipped({"b.dcm": members[1]})}, method)
    (folder / "in.zip").write_bytes(mutated(content, mutations))
    with contextlib.suppress(Refusal):
        for header in read_inputs([folder / "in.zip"], folder).require_readable():
            assert Path(header.path).read_bytes() in members


def spoilt(path, choice, how):
    """With one attribute, at any depth, missing, empty or malformed."""
    dataset = pydicom.dcmread(path)
    found = []
    dataset.walk(lambda holder, element: found.append((holder, element)))
    holder, element = found[choice % len(found)]
    if how is None:
        del holder[element.tag]
    elif element.keyword == "PixelData":
        element.value = element.value[: 2 * len(how) + 8]
    elif element.VR == "SQ":
        element.value = [pydicom.Dataset()] if how else []
    else:
        holder[element.tag] = pydicom.DataElement(element.tag, "LO", how)
    content = io.BytesIO()
    pydicom.dcmwrite(content, dataset)
    return content.getvalue()


@settings(max_examples=400)
@given(
    data=st.data(),
    choice=st.integers(0, 200),
    how=st.sampled_from([None, None, "", "", "x", "0", "-1", "nan", "1e999", "1\\2", "99999999"]),
)
def test_inspect_describes_a_course_whatever_one_attribute_is(small_course, data, choice, how):
    path = data.draw(st.sampled_from(small_course))
    headers = [read_header(spoilt(p, choice, how) if p == path else p.read_bytes(), p) for p in small_course]
    inputs = Inputs(headers, {header.path: header.path for header in headers})
    found = inspect(inputs, Collection(headers), Settings())
    named = {name for row in found["objects"] for name in row["files"]} | {row["file"] for row in found["unreadable"]}
    assert named == set(inputs.names)
