import json
import threading

import numpy as np
import pydicom
import pytest
from pydicom import uid
from sqlalchemy import select

from dicomnode.dicom import ct
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.rtstruct import read_structures, write_structures
from dicomnode.dicom.values import items
from dicomnode.errors import Refusal
from dicomnode.node.outbox import ORDER
from dicomnode.node.runner import Runner
from dicomnode.node.tables import Job
from dicomnode.pipelines.staging import save_object
from tests import builders
from tests.builders import collect, edit, item, prism, square
from tests.encodings import compress, enhanced, height_of, listening
from tests.test_dicom_reading import HEIGHTS, assert_is_ramp, only_series, ramp
from tests.validators import our_errors

LEGACY = uid.LegacyConvertedEnhancedCTImageStorage
VALID = {"PatientSex": "O", "PatientBirthDate": "", "StudyDate": "20260101", "StudyTime": "080000"}


@pytest.mark.parametrize(("position", "parts"), [("HFS", 1), ("FFP", 3), ("HFDL", 2)])
def test_frames_in_any_order_and_with_their_own_rescale_are_one_volume(tmp_path, monkeypatch, position, parts):
    enhanced(tmp_path, builders.ct(tmp_path, ramp, HEIGHTS, position), parts)
    compress(tmp_path / "0.dcm", uid.RLELossless)
    parsed = []
    monkeypatch.setattr(ct, "parse", lambda path: parsed.append(path) or parse(path))
    assert_is_ramp(tmp_path)
    assert len(parsed) == parts


def test_highdicoms_legacy_conversion_reads_as_its_slices_did(tmp_path):
    from highdicom.legacy import LegacyConvertedEnhancedCTImage

    more = {"AccessionNumber": "", "ReferringPhysicianName": "", "SliceThickness": 3, "SeriesNumber": 1, **VALID}
    slices = builders.ct(tmp_path / "slices", ramp, HEIGHTS, "FFS", Manufacturer="Acme", **more)
    LegacyConvertedEnhancedCTImage(slices, uid.generate_uid(), 2, uid.generate_uid(), 1).save_as(tmp_path / "one")
    assert_is_ramp(tmp_path / "one")


@pytest.mark.parametrize(("lost", "cause"), [("1.dcm", "has a gap"), ("2.dcm", "split over 3 objects")])
def test_a_missing_part_is_refused(tmp_path, lost, cause):
    total = {"InConcatenationTotalNumber": 3} if "split" in cause else {}
    enhanced(tmp_path, builders.ct(tmp_path, ramp, HEIGHTS), 3, LEGACY, **total)
    (tmp_path / lost).unlink()
    with pytest.raises(Refusal, match=cause):
        only_series(tmp_path)


def test_a_cbct_that_is_one_damaged_object_holds_its_course(cli, course):
    course.add_cbct()
    enhanced(course.folder / "day_1/cbct", course.add_cbct(1, matched=False))
    path = course.folder / "day_1/cbct/0.dcm"
    path.write_bytes(path.read_bytes()[:-100])
    case = cli("inspect", course.folder, "--json").json["cases"][-1]
    assert (case["pipeline"], case["state"], "truncated" in case["reason"]) == ("accumulate", "held", True)


def in_two_phases(number, groups):
    groups.FrameContentSequence[0].TemporalPositionIndex = 1 + number % 2


def twice_over(number, groups):
    groups.PlanePositionSequence[0].ImagePositionPatient[2] = 3 * (number % 5)


def sheared(number, groups):
    position = groups.PlanePositionSequence[0].ImagePositionPatient
    position[1] += position[2] / 4


def tilted(number, groups):
    groups.PlaneOrientationSequence = [item(ImageOrientationPatient=[1, 0, 0, 0, 0.96, 0.28])]


def iodine(number, groups):
    groups.PixelValueTransformationSequence[0].RescaleType = "MGML"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (in_two_phases, "2 volumes in one object"),
        (twice_over, "more than one volume"),
        (sheared, "sheared"),
        (tilted, "tilted"),
        (iodine, "not HU"),
    ],
)
def test_what_is_not_one_axial_volume_in_hu_is_refused_by_name(cli, tmp_path, change, cause):
    (dataset,) = enhanced(tmp_path / "ct", builders.ct(tmp_path / "ct", ramp, HEIGHTS))
    for number, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        change(number, groups)
    dataset.save_as(tmp_path / "ct/0.dcm")
    assert cause in cli("inspect", tmp_path / "ct", "--json").json["objects"][0]["about"]
    assert cause in cli("synthesize", tmp_path / "ct", "--out", tmp_path / "out").refusal


def test_a_localizer_among_the_frames_is_left_out_and_a_gated_object_gives_its_phase(tmp_path):
    (dataset,) = enhanced(tmp_path, builders.ct(tmp_path, ramp, HEIGHTS))
    gated = item(NominalPercentageOfRespiratoryPhase=30)
    dataset.SharedFunctionalGroupsSequence[0].RespiratorySynchronizationSequence = [gated]
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        if groups.PlanePositionSequence[0].ImagePositionPatient[2] == 0:
            groups.CTImageFrameTypeSequence = [item(FrameType=["ORIGINAL", "PRIMARY", "LOCALIZER", "NONE"])]
    dataset.save_as(tmp_path / "0.dcm")
    assert_is_ramp(tmp_path, HEIGHTS[1:])
    assert only_series(tmp_path).phase_percent == 30


def test_phases_derived_from_it_are_classic_slices_that_name_their_frames(tmp_path):
    objects = enhanced(tmp_path / "in", builders.ct(tmp_path / "in", ramp, HEIGHTS, **VALID), 2)
    builders.structure_set(tmp_path / "in/rois.dcm", [("Cube", prism(square(5), [3, 6]))], objects)
    collection = collect(tmp_path / "in")
    (series,), structures = collection.cts(), read_structures(*collection.structure_sets())
    images = builders.images_of(slices := ct.write_ct(ct.read_ct(series), series, "key", "label", 1, "derived"))
    assert [height_of(image.SourceImageSequence[0], objects) for image in images] == list(HEIGHTS)
    assert images[0].KVP == 120
    rois = write_structures(structures, ct.derived_images(series, "key"), parse(series.first.path), "key", "a", 2, "")
    assert rois.ROIContourSequence[0].ContourSequence[0].ContourImageSequence[0] == builders.reference(images[1])
    save_object(slices, tmp_path / "out")
    assert_is_ramp(tmp_path / "out")
    assert our_errors(next(tmp_path.glob("out/*/*")), tmp_path / "in/0.dcm") == []


def test_a_course_of_enhanced_cts_runs_on_the_node_and_its_results_name_their_frames(cli, course, tmp_path):
    slices = course.add_cbct(error=(2, 0, 0), matched=False)
    classic = cli("dvh", course.folder, "--json").json["structures"]
    planning = enhanced(course.folder / "ct", course.ct, 2, LEGACY)
    cbct = enhanced(course.folder / "day_0/cbct", slices, AcquisitionDateTime="20260303081500.5+0100")
    match = np.eye(4)
    match[:3, 3] = 7, -4, 5
    builders.registration(course.folder / "day_0/reg.dcm", planning, cbct, match)
    rois, same = [("Cube", prism(square(10), range(-9, 10, 3)))], course.structures.SOPInstanceUID
    builders.structure_set(course.folder / "rtstruct.dcm", rois, planning, SOPInstanceUID=same)
    edit(course.folder, **VALID)
    assert cli("dvh", course.folder, "--json").json["structures"] == classic

    with listening(tmp_path / "node") as node:
        assert not any(response.Status for response in node.send(*course.folder.rglob("*.dcm")))
        (case,) = [case for case in node.cases() if case["pipeline"] == "accumulate"]
        with node.catalog.transaction() as session:
            job_id = session.scalars(select(Job.id).filter_by(case_id=case["id"])).one()
        Runner(node.config, node.catalog, "test", None, threading.Event()).run(job_id)
    result = node.catalog.result_of(job_id)
    summary = (result / "summary.json").read_text()
    assert "2026-03-03" in summary
    mean = json.loads(summary)["structures"]["Cube"]["metrics"]["Dmean"]
    assert mean["delivered"] == pytest.approx((60 + 0.5 * 2) / 30, abs=0.01)

    written = {}
    for path in result.glob("dicom/*/*.dcm"):
        dataset = pydicom.dcmread(path)
        written[dataset.Modality] = dataset
        assert ORDER[dataset.Modality] == dataset.SOPClassUID
        assert our_errors(path, course.folder / "ct/0.dcm") == []
    contours = list(items(written["RTSTRUCT"], "ROIContourSequence", "ContourSequence"))
    assert {height_of(c.ContourImageSequence[0], cbct) - c.ContourData[2] for c in contours} == {0}
    for groups in written["SEG"].PerFrameFunctionalGroupsSequence:
        source = groups.DerivationImageSequence[0].SourceImageSequence[0]
        assert height_of(source, cbct) == groups.PlanePositionSequence[0].ImagePositionPatient[2]
    listed = items(written["REG"], "DeformableRegistrationSequence", "ReferencedImageSequence")
    assert [height_of(entry, cbct) for entry in listed] == [image.ImagePositionPatient[2] for image in slices]
    for modality in ("REG", "SEG"):
        whole = items(written[modality], "ReferencedSeriesSequence", "ReferencedInstanceSequence")
        assert list(whole) == [builders.reference(*cbct)]
