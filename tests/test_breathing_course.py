"""Phantom courses with known breathing and known daily shifts."""

import json
from pathlib import Path

import pytest

from dicomnode.dicom.ct import read_ct
from dicomnode.node.config import Config
from dicomnode.node.daemon import running
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.course_breathing import CourseBreathing
from dicomnode.pipelines.settings import Settings
from dicomnode.registration.images import Reference
from tests import builders, stand_in
from tests.breathing_phantom import BreathingCourse, add_swinging_limb
from tests.builders import PATIENT_ID, collect, edit, limb
from tests.scoring import objects_in


@pytest.mark.parametrize("state", [0.1, None], ids=["static", "average"])
def test_through_the_node_the_tumours_true_dose_is_in_the_intervals(cli, node, tmp_path, monkeypatch, state):
    def result(diaphragm_mm):
        assert cli("set-amplitude", PATIENT_ID, "--diaphragm-mm", diaphragm_mm, "--data-dir", node.data).status == 0
        folder = Path(node.case("accumulate", "kept")["result"])
        assert "Breathing is included" in objects_in(folder, "RTPLAN")[0].RTPlanDescription
        return json.loads((folder / "summary.json").read_text())

    stand_in.compute_here(monkeypatch)
    course = BreathingCourse.drawn(18, state, 2, 0)
    course.write(tmp_path / "input")
    routes = [{"pipeline": "accumulate", "settings": {"sampler": "laplace", "mesh_mm": 16, "model": "population"}}]
    with running(Config(port=node.port, data_dir=node.data, quiet_seconds=1, routes=routes)):
        node.send(tmp_path / "input")
        breathing, still = result(18), result(0)
    roi = breathing["structures"]["GTV"]
    for name, true in course.truth().items():
        found = roi["metrics"][name]
        assert found["low"] < true < found["high"] < found["planned"]
        assert abs(found["delivered"] - true) < abs(roi["split"][name]["without_breathing"] - true)
        assert roi["split"][name]["breathing_share"] > 0.5
        assert still["structures"]["GTV"]["split"][name]["breathing_share"] < 0.001
    assert breathing["breathing"]["diaphragm_source"] == "set for the patient"
    assert "assumed" in breathing["breathing"]["treatment_source"]
    assert all(("breathing_blur" in cbct) == (state is not None) for cbct in breathing["cbcts"])


def breathing_of(course, **settings):
    case = only_case(collect(course.folder), "accumulate", Settings(**settings))
    return CourseBreathing.of(case, Reference.of(read_ct(case.course.ct)), Settings(**settings), None, "given", None)


@pytest.mark.parametrize(
    ("label", "why"),
    [("Limb", "needs a planning CT with both lungs"), ("Limb DIBH", "in breath-holds"), ("MIP", "hold their motion")],
)
def test_a_course_that_has_no_breathing_says_why_and_no_amplitude_changes_it(course, label, why):
    course.add_cbct()
    edit(course.folder / "ct", SeriesDescription=label)
    found = breathing_of(course, surface_mm=10)
    assert (found.daily, found.key, found.facts["included"]) == (None, "", False)
    assert why in found.notes[0]


@pytest.mark.parametrize(("options", "swing_mm2"), [((), 12**2 / 8), (("--breathing", "gated"), 2.0)])
def test_a_course_breathes_as_its_4dct_shows(accumulate, course, options, swing_mm2):
    """The limb swings 12 mm along z, in a dose that falls by z^2 / 20. A gate holds the states 0, 1/4 and 1/4."""
    course.add_cbct()
    builders.dose(course.folder / "rtdose.dcm", lambda x, y, z: 60 - z**2 / 20, range(-30, 31, 2), course.plan)
    add_swinging_limb(course.folder, 12)
    summary = accumulate("--mesh-mm", 16, "--samples", 8, "--sampler", "laplace", *options)
    roi = summary["structures"]["Cube"]
    lost_gy = 30 * (roi["split"]["Dmean"]["without_breathing"] - roi["metrics"]["Dmean"]["delivered"])
    assert lost_gy == pytest.approx(swing_mm2 / 20, rel=0.1, abs=0.03)
    assert summary["breathing"]["synthetic"] is False


def test_a_4dct_that_is_not_whole_or_misses_the_high_dose_goes_unused(course):
    course.add_cbct()
    for percent in (0, 25, 50):
        builders.ct(course.folder / str(percent), limb, [27, 30], SeriesDescription=f"{percent}%")
    assert "has no phase between" in only_case(collect(course.folder), "accumulate", Settings()).course.notes[-1]
    builders.ct(course.folder / "75", limb, [27, 30], SeriesDescription="75%")
    assert "4DCT went unused. The 4DCT shows only" in breathing_of(course).notes[1]
