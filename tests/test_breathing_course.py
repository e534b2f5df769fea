"""Phantom courses with known breathing and known daily shifts."""

import json
from pathlib import Path

import pytest

from dicomnode.node.config import Config
from dicomnode.node.daemon import running
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.course_breathing import CourseBreathing, breathing_key
from dicomnode.pipelines.settings import Settings
from tests import builders, stand_in
from tests.breathing_phantom import BreathingCourse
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


def test_a_course_without_lungs_says_that_it_has_no_breathing(accumulate, course):
    course.add_cbct()
    summary = accumulate("--mesh-mm", 16, "--samples", 8, "--sampler", "laplace")
    assert not summary["breathing"]["included"]
    assert summary["structures"]["Cube"]["split"] is None
    assert any(note.startswith("Breathing is not included") for note in summary["notes"])


def test_a_breath_hold_course_has_none_and_no_amplitude_registers_it_again(course):
    course.add_cbct()
    edit(course.folder / "ct", SeriesDescription="Thorax DIBH")
    case = only_case(collect(course.folder), "accumulate", Settings())
    found = CourseBreathing.of(case, None, Settings(), None, "", None)
    assert found.daily is None
    assert "in breath-holds (the description of CT 'Thorax DIBH')" in found.notes[0]
    assert breathing_key(case, Settings(diaphragm_mm=5)) == found.key != breathing_key(case, Settings(breathing="free"))


def test_a_course_takes_its_breathing_from_a_whole_4dct_in_the_planning_frame(course):
    course.add_cbct()
    for percent in (0, 25, 50, 75):
        case = only_case(collect(course.folder), "accumulate", Settings())
        assert case.scan is None
        builders.ct(course.folder / str(percent), limb, [0, 3], SeriesDescription=f"{percent}%")
    assert "4DCT went unused" in case.course.notes[-1]
    case = only_case(collect(course.folder), "accumulate", Settings())
    assert {image.uid for image in case.scan.images} <= {header.uid for header in case.inputs}
