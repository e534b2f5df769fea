"""Measured 4DCTs: how they are linked, and what comes of them."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from dicomnode.errors import NotApplicable, Refusal
from dicomnode.pipelines import measured_motion
from dicomnode.pipelines.cases import candidates, only_case
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.settings import Settings
from dicomnode.pipelines.staging import save_object
from dicomnode.pipelines.synthesize import synthesize
from dicomnode.report.folder import write_result
from tests import breathing_phantom, builders
from tests.builders import collect, limb, prism, square
from tests.real_data import unpacked
from tests.scoring import objects_in, table
from tests.servers import free_port, storescp
from tests.validators import our_errors


def contours(structure_set, name):
    (number,) = (roi.ROINumber for roi in structure_set.StructureSetROISequence if roi.ROIName == name)
    (drawn,) = (roi for roi in structure_set.ROIContourSequence if roi.ReferencedROINumber == number)
    return [np.reshape(contour.ContourData, (-1, 3)).astype(float) for contour in drawn.ContourSequence]


def centroid(outlines):
    areas = [abs(np.cross(each, np.roll(each, 1, axis=0))[:, 2].sum()) for each in outlines]
    return np.average([(each.min(0) + each.max(0)) / 2 for each in outlines], 0, areas)


def test_popi_with_a_structure_on_one_phase_comes_back_from_the_node_with_it_on_all_ten(node, tmp_path):
    popi, port = unpacked("popi"), free_port()
    marks = {phase: table(popi / f"landmarks/{phase:02d}.csv") for phase in range(0, 100, 10)}
    chosen = np.linalg.norm(marks[10] - marks[60], axis=1).argmax()
    slices = {phase: objects_in(popi / f"{phase:02d}", "CT") for phase in marks}
    like = {
        key: slices[60][0].get(key) for key in ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID")
    }
    ball = breathing_phantom.ball(marks[60][chosen], 16, [float(image.ImagePositionPatient[2]) for image in slices[60]])
    builders.structure_set(tmp_path / "drawn.dcm", [("GTV", ball)], slices[60], {"GTV": "GTV"}, **like)
    with storescp(tmp_path / "back", port):
        node.start("--send-to", f"STORESCP@127.0.0.1:{port}", "--quiet-seconds", "4")
        node.send(*popi.glob("?0/*"), tmp_path / "drawn.dcm")
        result = Path(node.case("synthesize", "sent")["result"])
    assert objects_in(tmp_path / "back", "CT") == []
    sets, errors = objects_in(tmp_path / "back", "RTSTRUCT"), {}
    for found in sets:
        (series,) = found.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0].RTReferencedSeriesSequence
        (phase,) = (p for p in slices if slices[p][0].SeriesInstanceUID == series.SeriesInstanceUID)
        moved = centroid(contours(found, "GTV")) - centroid(ball)
        errors[phase] = np.linalg.norm(moved - (marks[phase] - marks[60])[chosen])
        heights = [np.ptp(np.concatenate(contours(found, n))[:, 2]) for n in ("GTV", "IGTV^4dct", "Env95_GTV^4dct")]
        assert heights == sorted(heights)
    assert len(sets) == len(errors) == 10
    assert np.mean([*errors.values()]) < 3 < np.linalg.norm((marks[10] - marks[60])[chosen]) / 4  # half a slice
    summary = json.loads((result / "summary.json").read_text())
    assert not summary["synthetic"]
    assert [summary["phases"][pick(summary["states"])] for pick in (np.argmin, np.argmax)] == [60, 10]
    excursion = summary["structures"]["GTV"]["excursion_mm"]["z"]
    assert excursion["low"] < np.ptp([marks[phase][chosen, 2] for phase in marks]) < excursion["high"]
    for kind in ("RTSTRUCT", "REG", "SEG"):
        assert our_errors(next(result.glob(f"dicom/{kind}*/*")), Path(slices[60][0].filename)) == []


def test_a_plan_on_the_average_gets_the_measured_4d_dose_and_a_static_ct_commissions_the_model(tmp_path, monkeypatch):
    course, folder = breathing_phantom.BreathingCourse(20, None, np.zeros((1, 3)), np.ones(1)), tmp_path / "input"
    course.write_planning(folder, 5)
    coarse = {"heights": range(-148, 129, 6), "pixel_mm": 6}
    for percent in (0, 17, 33, 50, 67, 83):
        breathing_phantom.scan(
            folder / str(percent), [np.cos(np.pi * percent / 100) ** 2], 20, f"T={percent}%", **coarse
        )
    elsewhere = {"FrameOfReferenceUID": "1.9", "StudyInstanceUID": "1.8"}
    breathing_phantom.scan(folder / "static", [0.0], 20, "Thorax", **coarse | elsewhere)
    settings, store = Settings(model="population"), FractionStore(tmp_path / "store")
    case = only_case(collect(folder), "synthesize", settings)
    result = synthesize(case, settings, store=store)
    (tmp_path / "out").mkdir()
    write_result(result, tmp_path / "out")
    assert {path.name.split("_")[0] for path in (tmp_path / "out/dicom").iterdir()} == {
        "DOC",
        "RTSTRUCT",
        "REG",
        "RTPLAN",
        "RTDOSE",
        "SEG",
    }
    true_mm = breathing_phantom.breath(course.centre, 20)[2]
    roi, metrics = result.summary["structures"]["GTV"], result.summary["doses"][0]["structures"]["GTV"]["metrics"]
    assert roi["excursion_mm"]["z"]["likely"] == pytest.approx(-true_mm, abs=1.5)
    assert roi["mid_position_mm"]["z"]["likely"] == pytest.approx(roi["drawn_centre_mm"]["z"], abs=0.1)
    for name, true in course.truth().items():
        assert abs(metrics[name]["breathing"] - true) < (metrics[name]["planned"] - true) / 3
    compared = result.summary["comparison"]
    assert compared["structures"]["GTV"]["z"]["measured"] == pytest.approx(true_mm, abs=1.5)
    errors = compared["lung_error_mm"]
    assert errors["with_measured_amplitude"] < errors["synthetic"] < errors["no_motion"] / 2
    assert "Synthetic against measured" in (tmp_path / "out/report.html").read_text()

    monkeypatch.setattr(measured_motion, "TvAlignment", None)
    again = measured_motion.Measured.of(case.scan, case.ct, measured_motion.Reference.of(result.ct), 0, store, print)
    assert again.orbit.states == pytest.approx(result.summary["states"], abs=1e-3)


def followed(folder):
    return synthesize(link(folder), Settings()).summary


@pytest.mark.parametrize("depth_mm", [0, 10])
def test_a_noisy_phantoms_4d_dose_is_the_analytic_blur_within_one_percent(course, depth_mm):
    def edge(x, y, z):
        return 60 * special.ndtr(z / 4)

    builders.dose(course.folder / "rtdose.dcm", edge, range(-30, 31, 2), course.plan)
    breathing_phantom.add_swinging_limb(course.folder, depth_mm, noise_hu=15)
    dose = synthesize(link(course.folder), Settings()).doses[0].dose
    x, y, z = dose.grid.points().numpy().transpose(3, 0, 1, 2)
    expected = np.mean([edge(x, y, z - depth_mm * (state - 0.5)) for state in breathing_phantom.states(50)], axis=0)
    assert np.abs(dose.numpy() - expected)[np.hypot(x, y) < 33].max() < 0.6


def test_a_patient_who_shifted_before_the_4dct_has_shifted_structures_and_the_planned_dose(course, tmp_path):
    rois = [("GTV", prism(square(10), range(-9, 10, 3))), ("Speck", prism(square(1, (15, 0)), [0]))]
    builders.structure_set(
        course.folder / "rtstruct.dcm", rois, course.ct, SOPInstanceUID=course.structures.SOPInstanceUID
    )
    for percent in (0, 33, 67):
        own = {"size": (48, 48), "spacing": (2, 2), "SeriesDescription": f"{percent}%"}
        builders.ct(course.folder / str(percent), lambda x, y, z: limb(x - 6, y, z - 1.5), range(-30, 31, 3), **own)
    result = synthesize(link(course.folder), Settings())
    assert result.summary["doses"][0]["structures"]["GTV"]["metrics"]["Dmean"]["breathing"] == pytest.approx(
        60, abs=0.05
    )
    assert any("lay 6.2 mm apart" in note for note in result.summary["notes"])
    save_object(next(iter(result.objects)), tmp_path / "out")
    (on_a_phase,) = objects_in(tmp_path / "out", "RTSTRUCT")
    for name, x in (("GTV", 6), ("Env95_GTV^4dct", 6), ("Speck", 21)):
        assert centroid(contours(on_a_phase, name))[0] == pytest.approx(x, abs=0.4)


def test_an_average_of_some_phases_is_their_mean_and_not_the_whole_cycles(course):
    builders.edit(course.folder / "ct", SeriesDescription="Ave 30-70%")
    breathing_phantom.add_swinging_limb(course.folder, 12, still_at=1 / 6)
    summary = synthesize(link(course.folder), Settings(targets=["Cube"])).summary
    assert summary["structures"]["Cube"]["mid_position_mm"]["z"]["likely"] == pytest.approx(
        -12 * (1 / 2 - 1 / 6), abs=0.4
    )
    assert summary["doses"][0]["treatment"] == "gated"


def test_a_target_that_the_phases_do_not_show_has_no_motion_and_no_4d_dose(course):
    breathing_phantom.add_swinging_limb(course.folder, 4, range(0, 31, 3))
    summary = synthesize(link(course.folder), Settings(targets=["Cube"])).summary
    assert summary["structures"]["Cube"] == {
        "motion_mm": dict.fromkeys("xyz"),
        "in_4dct": pytest.approx(0.57, abs=0.03),
    }
    assert summary["doses"] == []
    assert any("does not show all of 'Cube'" in note for note in summary["notes"])


def test_each_plans_4d_dose_has_its_own_structures_and_without_motion_is_the_planned(course):
    moved = builders.structure_set(
        course.folder / "new.dcm", [("Cube", prism(square(5, (20, 0)), [0, 3]))], course.ct, StructureSetDate="20260301"
    )
    builders.edit(course.folder / "rtstruct.dcm", StructureSetDate="20260201")
    builders.dose(
        course.folder / "d.dcm", builders.slope, range(-30, 31, 3), builders.plan(course.folder / "p.dcm", moved, 30)
    )
    breathing_phantom.add_swinging_limb(course.folder, 0)
    means = [dose["structures"]["Cube"]["metrics"]["Dmean"] for dose in followed(course.folder)["doses"]]
    assert sorted(mean["breathing"] for mean in means) == pytest.approx([60, 70], abs=0.02)


@pytest.fixture
def add(tmp_path):
    def series(label, drawn=False, **attributes):
        name = label.replace("%", "")
        slices = builders.ct(tmp_path / name, limb, [0, 3, 6], SeriesDescription=label, **attributes)
        rois = [("GTV", prism(square(5), [3]))]
        return builders.structure_set(tmp_path / f"{name}.dcm", rois, slices, **attributes) if drawn else None

    return series


def add_phases(add, percents=range(0, 100, 25), drawn=(), words="Gated"):
    return [add(f"{words} {percent}%", percent in drawn) for percent in percents]


def link(folder, **settings):
    return only_case(collect(folder), "synthesize", Settings(**settings))


def test_a_4dct_is_one_case_whatever_has_arrived_and_its_frames_static_ct_is_not_synthesised(add, tmp_path):
    add_phases(add, (0, 25, 50))
    add("Thorax")
    first, _ = candidates(collect(tmp_path))
    add_phases(add, [75])
    measured, static = candidates(found := collect(tmp_path))
    assert measured.anchor == first.anchor
    with pytest.raises(NotApplicable, match="has a measured 4DCT"):
        static.link(found, Settings())
    assert link(tmp_path).static.uid == static.anchor


@pytest.mark.parametrize("percents", [(0, 10, 20, 30, 40, 50), (10, 20, 30, 40, 50, 60, 70, 80, 90), (30, 50, 70)])
def test_a_4dct_that_lacks_a_part_of_the_cycle_is_held_until_accepted(add, tmp_path, percents):
    add_phases(add, percents)
    with pytest.raises(Refusal, match="has no phase between") as held:
        link(tmp_path)
    assert "motion may be too small" in link(tmp_path, accepted=[held.value.waiver]).notes[0]


def test_the_structure_set_is_a_plans_or_else_the_nearest_to_exhale_and_never_a_mips(add, tmp_path):
    add_phases(add, drawn=(0, 25))
    on_average, on_mip = add("Average", drawn=True), add("4D MIP", drawn=True)
    builders.plan(tmp_path / "plan.dcm", on_mip, 5)
    assert link(tmp_path).ct.first.label == "Gated 25%"
    assert on_mip.SOPInstanceUID in " ".join(link(tmp_path).notes)
    builders.plan(tmp_path / "plan.dcm", on_average, 5)
    assert link(tmp_path).ct.first.label == "Average"


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([f"CT_{percent}" for percent in range(0, 100, 10)], "export each with its percentage"),
        ([f"{percent}% {limb}" for percent in (25, 50, 75) for limb in ("Insp", "Exp")], "a phase twice"),
    ],
)
def test_phases_that_cannot_be_placed_in_the_cycle_are_neither_followed_nor_synthesised(add, tmp_path, labels, cause):
    for label in labels:
        add(label)
    with pytest.raises(Refusal, match=cause):
        link(tmp_path)


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        ("is_extreme", ["Max IP", "tMIP", "Thorax_MinIP"]),
        ("is_projection", ["AvgIP", "AvIP", "AverageIP", "UnTag"]),
        ("is_breath_hold", ["Thorax DI", "Mamma DIBH"]),
        (None, ["TC di centratura", "TC DI CENTRATURA", "Thorax non-BH", "Thorax FB (no DIBH)"]),
    ],
)
def test_what_a_description_says_of_a_scan(add, tmp_path, kind, labels):
    for label in labels:
        add(label)
    for series in collect(tmp_path).cts():
        assert getattr(series, kind) if kind else not (series.is_breath_hold or series.is_projection)


def test_a_heart_scan_is_no_4dct(add, tmp_path):
    add_phases(add, words="Cardiac")
    found = collect(tmp_path)
    for candidate in candidates(found):
        with pytest.raises(NotApplicable, match="phases of a gated scan"):
            candidate.link(found, Settings())
