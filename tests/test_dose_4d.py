"""`synthesize` with a plan's dose, on a coarse phantom."""

import json
import shutil

import highdicom
import numpy as np
import pytest

from dicomnode.cli import compute
from dicomnode.errors import Refusal
from dicomnode.geometry.solids import Plane
from dicomnode.geometry.structure import Structure
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.settings import Settings
from dicomnode.pipelines.targets import blank_envelopes, targets_among
from dicomnode.pipelines.treatment import Treatment
from tests import builders
from tests.breathing_phantom import BreathingCourse, states
from tests.builders import collect, edit, item
from tests.scoring import dose_points, gray, objects_in, table
from tests.validators import our_errors

COURSE = BreathingCourse.drawn(16, 0.5, 0, 0)
QUICK = {"phases": 2, "model": "population"}


@pytest.fixture(scope="module")
def planning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planning") / "input"
    COURSE.write_planning(folder, 5)
    return folder


@pytest.fixture(scope="module")
def result(planning):
    nodes, listed = dose_points(objects_in(planning, "RTDOSE")[0]), planning.parent / "points.csv"
    np.savetxt(listed, nodes[around_the_tumour(nodes)], delimiter=",", header="x,y,z", comments="")
    options = {"input_state": "exhale", "metric": ["V50Gy"], "points": listed}
    compute.synthesize([planning], planning.parent / "out", **options | QUICK)
    return planning.parent / "out"


def around_the_tumour(points):
    return np.linalg.norm(points - COURSE.centre, axis=-1) < 16


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def test_the_rtdose_is_the_plan_blurred_along_the_tumours_own_motion(result):
    summary, (dose,), (plan,) = summary_of(result), objects_in(result, "RTDOSE"), objects_in(result, "RTPLAN")
    inhale, exhale = table(result / "points.csv")[:, 1:].reshape(2, -1, 3)
    expected = np.mean([COURSE.gray(*(exhale + state * (inhale - exhale)).T) for state in states(30)], axis=0)
    assert gray(dose)[around_the_tumour(dose_points(dose))] == pytest.approx(expected, abs=0.6)
    assert (COURSE.gray(*exhale.T) - expected).max() > 15
    mean = summary["doses"][0]["structures"]["GTV"]["metrics"]["Dmean"]
    assert mean["low"] < mean["breathing"] - 3 < mean["breathing"] < mean["high"] < mean["planned"] + 0.1
    assert float(dose.DVHSequence[0].DVHMeanDose) == pytest.approx(mean["breathing"], abs=0.001)
    assert dose.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == plan.SOPInstanceUID
    assert (plan.RTPlanLabel, plan.ApprovalStatus) == ("SYNTH 4D DOSE", "UNAPPROVED")
    for words in ("photons only", "static dose cloud", "no interplay"):
        assert words in plan.RTPlanDescription
        assert words in (result / "report.html").read_text()
    assert "GTV,breathing," in (result / "dvh.csv").read_text(encoding="utf-8-sig")


def test_the_target_has_its_flag_its_envelopes_and_its_occupancy(result):
    roi = summary_of(result)["structures"]["GTV"]
    assert roi["may_exceed_5_mm"]
    assert roi["volume_cc"] < roi["envelope_cc"] < roi["confidence_envelope_cc"]
    (on_average,) = (each for each in objects_in(result, "RTSTRUCT") if each.SeriesDescription.endswith("AVG"))
    assert [each.ROIName for each in on_average.StructureSetROISequence] == ["GTV", "IGTV^synth", "Env95_GTV^synth"]
    volume = highdicom.seg.segread(next(result.glob("dicom/SEG*/*"))).get_volume()
    probability = volume.array[..., 0].astype(float)
    assert probability.sum() * 4**3 / 1000 == pytest.approx(roi["volume_cc"], rel=0.15)
    centre = np.average(volume.map_indices_to_reference(np.argwhere(probability > 0)), 0, probability[probability > 0])
    assert centre == pytest.approx([axis["likely"] for axis in roi["mid_position_mm"].values()], abs=1.2)
    assert centre[2] < roi["drawn_centre_mm"]["z"] - 4


@pytest.mark.parametrize("kind", ["RTPLAN", "RTDOSE", "SEG"])
def test_dciodvfy_finds_no_error(result, planning, kind):
    assert our_errors(next(result.glob(f"dicom/{kind}*/*")), planning / "ct/001.dcm") == []


def test_a_dose_that_cannot_be_used_stops_nothing_and_changes_no_other_object(result, planning, tmp_path):
    shutil.copytree(planning, tmp_path / "input")
    edit(tmp_path / "input/rtplan.dcm", BeamSequence=[item(BeamNumber=1, RadiationType="PROTON")])
    compute.synthesize([tmp_path / "input"], tmp_path / "out", input_state="exhale", **QUICK)
    assert any("no 4D dose" in note and "PROTON" in note for note in summary_of(tmp_path / "out")["notes"])
    but_the_report = (folder.glob("dicom/[!D]*/*") for folder in (result, tmp_path / "out"))
    with_dose, without = ({path.name: path.read_bytes() for path in paths} for paths in but_the_report)
    assert len(with_dose) == len(without) + 2
    assert without.items() <= with_dose.items()


def test_with_no_amplitude_it_is_the_planned_dose_of_all_sessions(planning, tmp_path):
    shutil.copytree(planning, tmp_path / "input")
    edit(tmp_path / "input/rtdose.dcm", DoseSummationType="FRACTION_SESSION", DoseGridScaling=2e-6)
    compute.synthesize([tmp_path / "input"], tmp_path / "out", diaphragm_mm=0, **QUICK)
    (dose,), summary = objects_in(tmp_path / "out", "RTDOSE"), summary_of(tmp_path / "out")
    assert gray(dose) == pytest.approx(gray(objects_in(planning, "RTDOSE")[0]), abs=0.002)
    row, roi = summary["doses"][0]["structures"]["GTV"]["metrics"]["D95%"], summary["structures"]["GTV"]
    assert [row[key] for key in ("low", "breathing", "high")] == pytest.approx([row["planned"]] * 3, abs=0.02)
    assert not roi["may_exceed_5_mm"]
    assert roi["confidence_envelope_cc"] == pytest.approx(roi["volume_cc"], rel=0.3)


@pytest.mark.parametrize(
    ("label", "in_plan", "settings", "technique", "source"),
    [
        ("Thorax", None, {}, "free", "assumed"),
        ("Thorax", None, {"assume_breathing": "gated"}, "gated", "assumed"),
        ("Thorax DIBH", "GATING", {}, "breath-hold", "description"),
        ("Thorax DIBH", None, {"breathing": "free"}, "free", "given"),
        ("Thorax", "GATING", {}, "gated", "RTPLAN"),
        ("Thorax", "NONE", {"assume_breathing": "gated"}, "free", "RTPLAN"),
        ("Thorax", "TRACKING", {}, "tracked", "RTPLAN"),
        ("Ave 30-70%", None, {}, "gated", "description"),
        ("Ave 80%-20%", None, {}, "gated", "description"),
        ("Ave 2020-10-20", None, {}, "free", "assumed"),
        ("Ave 0-90%", None, {}, "free", "assumed"),
    ],
)
def test_the_objects_say_how_the_patient_breathes_or_else_a_setting_does(
    course, label, in_plan, settings, technique, source
):
    edit(course.folder / "ct", SeriesDescription=label)
    synchronised = [item(RespiratoryMotionCompensationTechnique=in_plan)] if in_plan else []
    edit(course.folder / "rtplan.dcm", PatientSetupSequence=[item(MotionSynchronizationSequence=synchronised)])
    found = collect(course.folder)
    treatment = Treatment.of(found.cts()[0], found.of_kind("RTPLAN")[0], Settings(**settings), False)
    assert treatment.technique == technique
    assert source in treatment.source


def test_each_plan_on_the_ct_has_its_own_dose_and_a_part_of_one_has_none(course):
    builders.dose(
        course.folder / "boost.dcm",
        builders.slope,
        range(-30, 31, 3),
        builders.plan(course.folder / "p.dcm", course.structures, 5),
    )
    assert len(only_case(collect(course.folder), "synthesize", Settings()).doses) == 2
    edit(course.folder / "boost.dcm", DoseSummationType="BEAM")
    case = only_case(collect(course.folder), "synthesize", Settings())
    assert [each.dose.first.uid for each in case.doses] == [course.dose.SOPInstanceUID]
    assert "no 4D dose" in case.notes[0]


def test_what_does_not_breathe_is_no_target():
    couch = Structure("Couch", "a", (Plane(0.0, (builders.square(5),)),), np.arange(3.0), kind="SUPPORT")
    with pytest.raises(Refusal, match="No anatomical ROI with contours is named 'Couch'"):
        targets_among([couch], ["Couch"])


def test_an_envelope_never_takes_the_name_of_a_drawn_roi():
    drawn = [Structure(name, "a") for name in ("GTV", "IGTV^synth")]
    (swept,), (envelope,) = blank_envelopes(drawn[:1], drawn, "synth", 90)
    assert (swept.name, envelope.name) == ("IGTV^synth_2", "Env90_GTV^synth")
