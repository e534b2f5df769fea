import shutil

import pytest
from pydicom import uid
from pynetdicom import AllStoragePresentationContexts

from dicomnode.dicom.planning import doses_by_plan
from dicomnode.errors import Refusal
from dicomnode.pipelines.cases import candidates, only_case
from dicomnode.pipelines.settings import Settings
from tests import builders
from tests.builders import FRAME, MONDAY, collect, edit, item, reference


def link(course, **settings):
    return only_case(collect(course.folder), "accumulate", Settings(**settings)).course


def uids(headers):
    return [header.uid for header in headers]


def hotter(x, y, z):
    return 70 + 0 * x


def replace_plan(course, radiation, **attributes):
    same = {"SOPInstanceUID": course.plan.SOPInstanceUID}
    builders.plan(course.folder / "rtplan.dcm", course.structures, 30, radiation, **same | attributes)


def test_a_dose_on_a_cbct_is_an_input_of_the_course_but_not_of_the_registration(course):
    course.add_cbct(0)
    cbct = course.add_cbct(1)
    before = link(course)
    dose = course.add_dose(cbct, course.plan)
    after = link(course)
    assert after.images[0].dose is None
    assert uids(after.images[1].dose.parts) == [dose.SOPInstanceUID]
    assert (after.images[1].dose.fractions, after.images[1].dose.stated) == (30, True)
    assert uids(after.dose.parts) == [course.dose.SOPInstanceUID]
    assert sorted(uids(after.inputs)) == sorted([*uids(before.inputs), dose.SOPInstanceUID])
    assert after.images[1].inputs == before.images[1].inputs
    assert after.static_cloud_holds


@pytest.mark.parametrize(
    ("absent", "summation", "expected"),
    [
        ([], "PLAN", (1, True)),
        (["copy_rtstruct"], "PLAN", (1, True)),
        (["copy_rtplan"], "PLAN", (None, False)),
        (["copy_rtplan", "copy_rtstruct"], "FRACTION_SESSION", (1, True)),
    ],
)
def test_a_dose_of_a_copy_of_the_plan_is_for_the_copys_fractions(course, absent, summation, expected):
    cbct = course.add_cbct()
    copy = course.add_plan(cbct, 1)
    course.add_dose(cbct, copy, DoseSummationType=summation)
    for name in absent:
        (course.folder / f"{name}.dcm").unlink()
    linked = link(course)
    assert (linked.images[0].dose.fractions, linked.images[0].dose.stated) == expected
    assert (copy.SOPInstanceUID in uids(linked.inputs)) == ("copy_rtplan" not in absent)


def test_a_copys_structure_set_that_names_no_series_makes_no_second_plan(course):
    cbct = course.add_cbct(matched=False)
    course.add_dose(cbct, course.add_plan(cbct, 30))
    edit(course.folder / "copy_rtstruct.dcm", ReferencedFrameOfReferenceSequence=None)
    assert link(course).images[0].dose.fractions == 30


def test_without_a_plan_the_fractions_are_assumed_unless_the_absent_plan_is_the_courses(course):
    cbct = course.add_cbct()
    course.add_dose(cbct)
    assert link(course).images[0].dose.stated is False
    course.add_dose(cbct, course.plan)
    (course.folder / "rtplan.dcm").unlink()
    dose = link(course, fractions=30).images[0].dose
    assert (dose.plan, dose.fractions, dose.stated) == (None, None, True)


def test_beam_doses_are_taken_only_when_each_is_there(course):
    cbct = course.add_cbct()
    for number in (1, 2):
        group = item(ReferencedBeamSequence=[item(ReferencedBeamNumber=number)])
        of_beam = [reference(course.plan, ReferencedFractionGroupSequence=[group])]
        course.add_dose(cbct, name=f"beam{number}", DoseSummationType="BEAM", ReferencedRTPlanSequence=of_beam)
    assert len(link(course).images[0].dose.parts) == 2
    (course.folder / "beam2.dcm").unlink()
    with pytest.raises(Refusal, match=r"2026-03-02.*doses for beams \[1\]"):
        link(course)


@pytest.mark.parametrize("frame", [FRAME, "1.2.3.7"])
@pytest.mark.parametrize("maker", ["A TPS", "dicomnode"])
def test_where_cbcts_share_a_frame_the_structure_set_says_which_has_the_dose(course, frame, maker):
    scans = [course.add_cbct(day, matched=frame != FRAME, FrameOfReferenceUID=frame) for day in (0, 1)]
    course.add_dose(scans[0], course.add_plan(scans[0], 30))
    edit(course.folder / "copy_rtstruct.dcm", Manufacturer=maker)
    linked = link(course)
    assert [image.dose is not None for image in linked.images] == [True, False]
    assert not linked.notes


def test_a_dose_that_could_be_on_either_of_two_cbcts_is_refused(course):
    scans = [course.add_cbct(day, FrameOfReferenceUID="1.2.3.7") for day in (0, 1)]
    course.add_dose(scans[0], course.plan)
    with pytest.raises(Refusal, match=r"any of .*2026-03-02.*2026-03-03"):
        link(course)


def test_a_dose_is_not_given_to_another_cbct_in_the_frame_of_its_missing_one(course):
    scans = [course.add_cbct(day, FrameOfReferenceUID="1.2.3.7") for day in (0, 1)]
    course.add_dose(scans[1], course.add_plan(scans[1], 30))
    shutil.rmtree(course.folder / "day_1")
    with pytest.raises(Refusal, match="no CBCT that is here goes with it"):
        link(course)
    assert link(course, allow_incomplete=True).images[0].dose is None


def test_a_dose_in_the_planning_frame_that_leads_to_no_cbct_is_never_dropped_unsaid(course):
    cbct = course.add_cbct(matched=False, FrameOfReferenceUID=FRAME)
    course.add_dose(cbct, course.plan, DoseSummationType="FRACTION_SESSION")
    assert "went unused" in link(course).notes[0]
    course.add_dose(cbct)
    builders.record(course.folder / "record.dcm", course.plan, 1, MONDAY)
    with pytest.raises(Refusal, match="leads to no image"):
        only_case(collect(course.folder), "accumulate", Settings(), plan="Clinical")


def test_a_dose_on_a_days_earlier_cbct_is_noted(course):
    dose = course.add_dose(course.add_cbct(), course.plan)
    course.add_cbct(name="again", SeriesTime="081000")
    linked = link(course)
    assert linked.images[0].dose is None
    assert f"{dose.SOPInstanceUID}' went unused" in " ".join(linked.notes)


@pytest.mark.parametrize("differing", [{"gray": hotter}, {"DoseSummationType": "FRACTION_SESSION"}, {"plan": None}])
def test_two_different_doses_on_one_cbct_are_refused_and_a_second_export_is_not(course, differing):
    cbct = course.add_cbct()
    first = course.add_dose(cbct, course.plan)
    course.add_dose(cbct, course.plan, "second")
    assert len(link(course).images[0].dose.parts) == 1
    second = course.add_dose(cbct, name="second", **{"plan": course.plan} | differing)
    with pytest.raises(Refusal, match="several recalculated doses") as refused:
        link(course)
    assert first.SOPInstanceUID in str(refused.value)
    assert second.SOPInstanceUID in str(refused.value)


@pytest.mark.parametrize("summation", ["PLAN", "FRACTION_SESSION"])
def test_a_dose_whose_cbct_has_not_come_holds_the_course(course, summation):
    course.add_cbct(0)
    course.add_dose(course.add_cbct(1), course.plan, DoseSummationType=summation)
    shutil.rmtree(course.folder / "day_1")
    with pytest.raises(Refusal, match="no CBCT that is here goes with it"):
        link(course)
    assert "no CBCT that is here" in link(course, allow_incomplete=True).notes[0]


def test_a_dose_of_a_copy_whose_cbct_has_not_come_is_named(course):
    course.add_cbct(0)
    cbct = course.add_cbct(1)
    course.add_dose(cbct, course.add_plan(cbct, 30))
    shutil.rmtree(course.folder / "day_1")
    with pytest.raises(Refusal, match="RTPLAN 'copy'"):
        link(course)
    linked = only_case(collect(course.folder), "accumulate", Settings(), plan="Clinical").course
    assert "leads to no image" in linked.notes[0]


def test_a_recalculated_dose_never_stands_in_for_the_planned_one(course):
    course.add_dose(course.add_cbct(), course.plan)
    (course.folder / "rtdose.dcm").unlink()
    with pytest.raises(Refusal, match="no planned dose"):
        link(course)
    shutil.rmtree(course.folder / "day_0")
    (orphan,) = (c for c in candidates(collect(course.folder)) if c.pipeline == "accumulate")
    assert "links to no CBCT and no planned dose" in orphan.orphaned


def test_a_recalculated_dose_alone_still_has_a_dvh(course):
    cbct = course.add_cbct(matched=False, FrameOfReferenceUID=FRAME)
    copy = course.add_plan(cbct, 30)
    course.add_dose(cbct, copy)
    (course.folder / "rtdose.dcm").unlink()
    assert list(doses_by_plan(collect(course.folder), ours=True)) == [copy.SOPInstanceUID]


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"PatientID": "someone else"}, "another patient"),
        ({"DoseType": "EFFECTIVE"}, "DoseType EFFECTIVE and the planned dose PHYSICAL"),
        ({"DoseSummationType": "MULTI_PLAN"}, "several plans"),
    ],
)
def test_a_dose_that_cannot_be_added_to_the_course_is_refused(course, attributes, reason):
    course.add_dose(course.add_cbct(), course.plan, **attributes)
    with pytest.raises(Refusal, match=reason):
        link(course, allow_incomplete=True)


def test_a_dose_of_a_plan_that_is_no_copy_is_refused(course):
    cbct = course.add_cbct()
    course.add_dose(cbct, course.add_plan(cbct, 30, radiation="PROTON"))
    with pytest.raises(Refusal, match="no copy"):
        link(course)
    course.add_dose(cbct, course.add_plan(course.ct, 5, "boost"))
    with pytest.raises(Refusal, match="another plan on a planning CT"):
        link(course)


def test_our_own_doses_routed_back_change_nothing(course):
    cbct = course.add_cbct()
    before = link(course)
    course.add_dose(cbct, course.plan, Manufacturer="dicomnode")
    ours = builders.plan(course.folder / "ours.dcm", course.structures, 1, Manufacturer="dicomnode")
    course.add_dose(course.ct, ours, "exported_again", Manufacturer="A TPS")
    assert link(course).inputs == before.inputs


@pytest.mark.parametrize("what", ["PROTON", "ION", "ELECTRON", "biologically weighted"])
def test_where_the_static_cloud_fails_every_cbct_needs_its_dose(course, what):
    kind = "PHYSICAL" if what.isupper() else "EFFECTIVE"
    replace_plan(course, what if what.isupper() else "PHOTON")
    edit(course.folder / "rtdose.dcm", DoseType=kind)
    scans = [course.add_cbct(day) for day in (0, 1)]
    course.add_dose(scans[0], course.plan, DoseType=kind)
    with pytest.raises(Refusal, match=f"{what}.*CBCTs of 2026-03-03 have no recalculated dose"):
        link(course)
    course.add_dose(scans[1], course.plan, "second", DoseType=kind)
    assert not link(course).static_cloud_holds


def test_an_absent_ion_plan_is_known_by_the_doses_reference(course):
    course.add_cbct()
    (course.folder / "rtplan.dcm").unlink()
    course.plan.SOPClassUID = uid.RTIonPlanStorage
    edit(course.folder / "rtdose.dcm", ReferencedRTPlanSequence=[reference(course.plan)])
    with pytest.raises(Refusal, match="uses ION"):
        link(course, fractions=30)


def test_brachytherapy_is_refused_even_with_recalculated_doses(course):
    replace_plan(course, "PHOTON", BeamSequence=[], ApplicationSetupSequence=[item()])
    course.add_dose(course.add_cbct(), course.plan)
    with pytest.raises(Refusal, match="BRACHY"):
        link(course)


def test_ion_records_count_fractions(course):
    replace_plan(course, "PROTON")
    course.add_dose(course.add_cbct(), course.plan)
    ion, path = uid.RTIonBeamsTreatmentRecordStorage, course.folder / "record.dcm"
    beams = builders.record(path, course.plan, 3, MONDAY).TreatmentSessionBeamSequence
    edit(path, SOPClassUID=ion, TreatmentSessionBeamSequence=None, TreatmentSessionIonBeamSequence=beams)
    assert only_case(collect(course.folder), "accumulate", Settings()).schedule.delivered == 3
    assert ion in {context.abstract_syntax for context in AllStoragePresentationContexts}  # what the receiver takes


def test_inspect_says_which_cbct_a_dose_is_on(cli, course):
    course.add_dose(course.add_cbct(), course.plan)
    found = cli("inspect", course.folder, "--json").json
    assert sum("recalculated on CBCT" in row["about"] for row in found["objects"]) == 1
    assert "1 with a recalculated dose" in found["cases"][-1]["reason"]
