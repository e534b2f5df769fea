"""DCMTK sends a simulated course to a node in shuffled order, and everything is checked on what DCMTK gets back."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicompylercore.dvh import DVH
from rt_utils import RTStructBuilder

from tests import scoring
from tests.real_data import program, simulated_course
from tests.scoring import objects_in
from tests.servers import Node, free_port, storescp
from tests.validators import our_errors

GOALS = "Parotid_R|R Parotid Dmean < 45.2 Gy\nptv54 D95% > 55 Gy\nLarynx Dmean < 41 Gy"
ROUTES = '[[routes]]\npipeline = "synthesize"\n[[routes]]\npipeline = "accumulate"\ngoals = "goals.txt"'


@pytest.fixture(scope="module")
def received(tmp_path_factory):
    """The objects in back/, beside the node's summary.json."""
    folder, port = tmp_path_factory.mktemp("course"), free_port()
    files = sorted(file for file in (simulated_course() / "input").rglob("*") if file.is_file())
    random.Random(0).shuffle(files)
    node = Node(folder)
    with storescp(folder / "back", port):
        (folder / "goals.txt").write_text(GOALS)
        (folder / "node.toml").write_text(ROUTES)
        node.start("--config", folder / "node.toml", "--send-to", f"STORESCP@127.0.0.1:{port}", "--quiet-seconds", "5")
        try:
            node.send(*files)
            shutil.copy(Path(node.case("accumulate", "sent")["result"]) / "summary.json", folder)
            assert "lungs" in node.case("synthesize", "skipped")["reason"]
        finally:
            assert node.stop() == 0
    return folder / "back"


def test_storescp_gets_the_dose_with_its_plan_and_a_structure_set_and_a_reg_for_each_cbct(received):
    (dose,), (plan,) = objects_in(received, "RTDOSE"), objects_in(received, "RTPLAN")
    registrations = {registration.SOPInstanceUID for registration in objects_in(received, "REG")}
    assert len(registrations) == len(objects_in(received, "RTSTRUCT")) == len(objects_in(received, "SEG")) == 3
    assert len(list(received.iterdir())) == 13
    assert dose.SeriesDescription == "ACCUM 3/3 fx"
    assert dose.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == plan.SOPInstanceUID
    assert {entry.ReferencedSOPInstanceUID for entry in dose.ReferencedSpatialRegistrationSequence} == registrations
    assert plan.ApprovalStatus == "UNAPPROVED"
    assert "BeamSequence" not in plan


def test_the_mean_point_error_of_every_fraction_is_under_half_a_millimetre(received):
    couch_match_alone, ours = scoring.point_errors(simulated_course(), received).T
    assert couch_match_alone.min() > 2
    assert ours.max() < 0.5


def test_the_dose_error_is_under_half_of_the_planned_doses(received):
    planned, ours = scoring.dose_errors(simulated_course(), received)
    assert ours < planned / 2


@pytest.mark.parametrize("modality", ["RTDOSE", "RTPLAN", "RTSTRUCT", "REG", "SEG", "SR", "DOC"])
def test_dciodvfy_finds_no_error(received, modality):
    source = next((simulated_course() / "input/ct").iterdir())
    assert our_errors(objects_in(received, modality)[0].filename, source) == []


def test_rt_utils_finds_the_mandible_on_the_cbcts_bone(received):
    cbct = simulated_course() / "input/fraction_03/cbct"
    study = pydicom.dcmread(cbct / "001.dcm").StudyInstanceUID
    (ours,) = (found for found in objects_in(received, "RTSTRUCT") if found.StudyInstanceUID == study)
    structures = RTStructBuilder.create_from(str(cbct), ours.filename)
    (name,) = (name for name in structures.get_roi_names() if "mandible" in name.lower())
    hounsfield = sitk.GetArrayFromImage(scoring.ct_image(cbct)).transpose(1, 2, 0)
    assert np.median(hounsfield[structures.get_roi_mask_by_name(name)]) > 300


def test_dicompyler_reads_the_dvhs_that_the_summary_gives(received):
    (dose,) = objects_in(received, "RTDOSE")
    summary = json.loads(received.with_name("summary.json").read_text())["structures"]
    rois = pydicom.dcmread(simulated_course() / "input/rtstruct.dcm", force=True).StructureSetROISequence
    covered = [roi for roi in rois if summary.get(roi.ROIName, {}).get("coverage", 0) > 0.999]
    assert len(covered) == len(dose.DVHSequence) > 10
    for roi in covered:
        theirs, ours = DVH.from_dicom_dvh(dose, roi.ROINumber), summary[roi.ROIName]
        assert theirs.volume == pytest.approx(ours["volume_cc"], rel=2e-3)
        assert theirs.mean == pytest.approx(ours["metrics"]["Dmean"]["delivered"], abs=0.05)
        assert theirs.statistic("D95").value == pytest.approx(ours["metrics"]["D95%"]["delivered"], abs=0.1)


def test_the_intervals_hold_the_true_dose_within_the_plans_error_and_a_broken_goal_raises_the_alert(received, cli):
    course = simulated_course()
    true = cli("dvh", course / "truth/dose.dcm", course / "input/rtstruct.dcm", course / "input/ct", "--json").json
    ours = json.loads(received.with_name("summary.json").read_text())["structures"]
    for metric in ("Dmean", "D95%", "D2%"):
        rows = [(roi["metrics"][metric], true["structures"][name]["metrics"][metric]) for name, roi in ours.items()]
        assert np.mean([found["low"] <= value <= found["high"] for found, value in rows]) >= 0.9
    rows = [(roi["metrics"]["Dmean"], true["structures"][name]["metrics"]["Dmean"]) for name, roi in ours.items()]
    assert sum(found["high"] - found["low"] for found, _ in rows) / 2 < sum(abs(f["planned"] - v) for f, v in rows)

    goals = json.loads(received.with_name("summary.json").read_text())["goals"]
    parotid = true["structures"]["R Parotid"]["metrics"]["Dmean"]
    assert goals[0]["planned"] < goals[0]["limit"] < parotid, "the deformation must truly break this goal"
    assert [goal["verdict"] for goal in goals] == ["missed", "met", "met"]
    assert [objects_in(received, kind)[0].SeriesDescription for kind in ("SR", "DOC")] == ["ACCUM 3/3 fx ALERT"] * 2


def test_plastimatch_places_the_dose_where_we_do(received, tmp_path):
    (dose,) = objects_in(received, "RTDOSE")
    (tmp_path / "in").mkdir()
    shutil.copy(dose.filename, tmp_path / "in/dose.dcm")
    command = [program("plastimatch"), "convert", "--input", tmp_path / "in", "--output-dose-img", tmp_path / "d.mha"]
    subprocess.run(command, check=True, capture_output=True)
    theirs, points = sitk.ReadImage(tmp_path / "d.mha"), scoring.dose_points(dose)
    assert theirs.GetDirection() == (1, 0, 0, 0, 1, 0, 0, 0, 1)
    placed = scoring.interpolated(sitk.GetArrayFromImage(theirs), theirs.GetOrigin(), theirs.GetSpacing(), points)
    assert np.abs(placed - scoring.gray(dose)).max() < 0.01


def test_without_deformation_each_mean_dose_is_the_planned_within_1_percent_and_there_is_no_alert(cli, tmp_path):
    still = simulated_course("--scale", "0", "--cbcts", "1")
    (tmp_path / "goals.txt").write_text(GOALS)
    outcome = cli("accumulate", still / "input", "--goals", tmp_path / "goals.txt", "--out", tmp_path / "out")
    assert "No alert. By the end of the course, 3 of 3 goals met.\n" in outcome.out
    shifts = scoring.mean_dose_shifts(json.loads((tmp_path / "out/summary.json").read_text()))
    assert len(shifts) > 20
    assert {name: shift for name, shift in shifts.items() if abs(shift) > 0.6} == {}
