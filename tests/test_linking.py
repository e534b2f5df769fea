import datetime
import shutil

import numpy as np
import pytest
from pydicom import uid

from dicomnode.errors import NotApplicable, Refusal
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.settings import Settings
from tests import builders
from tests.builders import MONDAY, collect, edit, limb, slope


def link(course, pipeline="accumulate", **settings):
    return only_case(collect(course.folder), pipeline, Settings(**settings))


def test_a_second_cbct_on_a_day_or_a_resend_adds_no_fraction_and_the_last_matched_one_counts(course):
    course.add_cbct(0)
    last_matched = course.add_cbct(0, name="again", SeriesTime="081000")
    course.add_cbct(0, name="after", SeriesTime="083000", matched=False)
    shutil.copytree(course.folder / "again", course.folder / "resent")
    case = link(course)
    assert case.schedule.delivered == 1
    assert [image.series.uid for image in case.course.images] == [last_matched[0].SeriesInstanceUID]


def test_the_online_match_wins_over_an_offline_review(course):
    cbct = course.add_cbct()
    builders.registration(course.folder / "r.dcm", course.ct, cbct, np.eye(4), ContentLabel="OFFLINE", ContentTime="17")
    assert link(course).course.images[0].match.label == "ONLINEMATCH"


def test_records_count_the_fractions_and_an_unfinished_one_is_refused(course):
    course.add_cbct()
    for number in (1, 2, 3):
        builders.record(course.folder / f"record{number}.dcm", course.plan, number, MONDAY + datetime.timedelta(number))
    assert link(course).schedule.counts == (3,)
    builders.record(course.folder / "record3.dcm", course.plan, 3, MONDAY + datetime.timedelta(3), ending="MACHINE")
    with pytest.raises(Refusal, match="beam 2 of fraction 3"):
        link(course)


def test_records_that_disagree_with_the_cbcts_or_the_given_count_are_pointed_out(course):
    course.add_cbct(0)
    course.add_cbct(1)
    builders.record(course.folder / "record.dcm", course.plan, 1, MONDAY)
    assert "CBCTs of 2026-03-03 are not in this dose" in link(course).course.notes[0]
    assert "the records end at 1" in link(course, delivered=2).course.notes[0]


def test_a_scan_that_is_matched_during_the_course_is_never_dropped_unsaid(course):
    course.add_cbct(1)
    course.add_cbct(0, ManufacturerModelName="Hi-Art")
    with pytest.raises(Refusal, match="not known as a CBCT"):
        link(course)
    case = only_case(collect(course.folder, cbct_sources=["Hi-Art"]), "accumulate", Settings())
    assert case.schedule.delivered == 2


def test_a_cbct_of_an_earlier_course_is_refused(course):
    course.add_cbct(0)
    course.add_cbct(-400, name="old", matched=False)
    with pytest.raises(Refusal, match="more than 90 days older"):
        link(course, delivered=20)
    shutil.rmtree(course.folder / "day_0")
    edit(course.folder / "ct", SeriesDate="20260220")
    with pytest.raises(Refusal, match="older than the planning CT"):
        link(course)


def test_a_cbct_that_was_treated_on_another_ct_is_refused(course):
    cbct = course.add_cbct()
    edit(course.folder / "day_0/reg.dcm", ContentLabel="OFFLINE_REVIEW")
    former = builders.ct(course.folder.parent / "former", limb, [0, 3], FrameOfReferenceUID="1.2.3.9")
    builders.registration(course.folder / "online.dcm", former, cbct, np.eye(4), FrameOfReferenceUID="1.2.3.9")
    with pytest.raises(Refusal, match="matched online to another CT"):
        link(course)


def test_a_day_whose_records_name_another_plan_is_refused(course):
    course.add_cbct()
    builders.record(
        course.folder / "record.dcm", builders.plan(course.folder / "b.dcm", course.structures, 5), 1, MONDAY
    )
    with pytest.raises(Refusal, match="records of 2026-03-02 name another plan"):
        link(course)


def test_a_cbcts_own_structure_set_tells_of_missing_end_slices(course):
    cbct = course.add_cbct(matched=False)
    builders.structure_set(course.folder / "setup.dcm", [], cbct, FrameOfReferenceUID=cbct[0].FrameOfReferenceUID)
    (course.folder / "day_0/cbct/021.dcm").unlink()
    with pytest.raises(Refusal, match="lacks 1 of the 21 slices"):
        link(course)


def test_a_linked_folder_is_followed_once(course, tmp_path):
    course.add_cbct(0)
    course.add_cbct(1)
    (course.folder / "day_1").symlink_to((course.folder / "day_1").rename(tmp_path / "elsewhere"))
    (course.folder / "loop").symlink_to(course.folder)
    assert link(course).schedule.delivered == 2


def test_a_second_export_and_an_unused_odd_structure_set_change_nothing(course):
    course.add_cbct()
    edit(shutil.copy(course.folder / "rtplan.dcm", course.folder / "plan_again.dcm"), InstanceCreationDate="20260303")
    edit(shutil.copy(course.folder / "rtdose.dcm", course.folder / "dose_again.dcm"), SOPInstanceUID=uid.generate_uid())
    other = builders.ct(course.folder / "other", limb, [0, 3])
    builders.structure_set(
        course.folder / "odd.dcm", [("A", builders.prism(builders.square(5), [0]))], course.ct + other
    )
    assert len(link(course).course.dose.parts) == 1


def test_a_reg_that_moves_a_cbct_within_the_planning_frame_is_refused(course):
    cbct = course.add_cbct(FrameOfReferenceUID=builders.FRAME)
    with pytest.raises(Refusal, match="moves it"):
        link(course)
    builders.registration(course.folder / "day_0/reg.dcm", course.ct, cbct, np.eye(4))
    assert link(course).course.images[0].positioned


def test_without_a_plan_the_number_of_fractions_must_be_given(course):
    course.add_cbct()
    (course.folder / "rtplan.dcm").unlink()
    with pytest.raises(Refusal, match=r"number of fractions is unknown.*--fractions"):
        link(course)
    assert link(course, fractions=20).schedule.planned == 20


def test_a_number_of_fractions_that_contradicts_the_plan_is_refused(course):
    course.add_cbct()
    with pytest.raises(Refusal, match="has 30 fractions, but 20"):
        link(course, fractions=20)


@pytest.mark.parametrize("matched", [True, False])
def test_another_patients_cbct_is_refused(course, matched):
    course.add_cbct(0)
    course.add_cbct(1, matched=matched, PatientID="someone else")
    with pytest.raises(Refusal, match="another patient"):
        link(course)


def test_an_empty_patient_id_links_nothing(course):
    course.add_cbct(matched=False)
    edit(course.folder, PatientID="")
    with pytest.raises(Refusal, match="links to no planned dose"):
        link(course)


def test_two_patients_without_an_id_keep_their_own_records_and_plans(course, tmp_path):
    course.add_cbct(3)
    builders.record(course.folder / "record.dcm", course.plan, 4, MONDAY + datetime.timedelta(3))
    own = {"StudyInstanceUID": "1.2.4.1", "FrameOfReferenceUID": "1.2.4.2"}
    plan = builders.plan(tmp_path / "other/plan.dcm", builders.structure_set(tmp_path / "other/rs.dcm", []), 30)
    builders.dose(tmp_path / "other/dose.dcm", slope, [0, 3], plan)
    for day in range(4):
        builders.record(tmp_path / f"other/{day}.dcm", plan, day + 1, MONDAY + datetime.timedelta(day))
    edit(tmp_path / "other", **own)
    edit(tmp_path, PatientID="")
    case = only_case(collect(tmp_path), "accumulate", Settings(), course.plan.SOPInstanceUID)
    assert case.schedule.delivered == 4
    assert "another plan" not in " ".join(case.course.notes).replace("If they were another plan's", "")


@pytest.mark.parametrize("listed", [True, False])
def test_one_slice_without_a_position_is_left_out_and_several_are_a_gap(course, listed):
    if not listed:
        (course.folder / "rtstruct.dcm").unlink()
    edit(course.folder / "ct/009.dcm", ImagePositionPatient=None)
    coronal = {"SOPInstanceUID": uid.generate_uid(), "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
    edit(shutil.copy(course.folder / "ct/003.dcm", course.folder / "ct/key.dcm"), **coronal)
    assert link(course, "synthesize").ct.z.tolist() == [z for z in range(-30, 31, 3) if z != -6]
    (course.folder / "ct/key.dcm").unlink()
    edit(course.folder / "ct/010.dcm", ImagePositionPatient=None)
    with pytest.raises(Refusal, match=r"between z = -9.0 and 0.0 mm. 2 of its images"):
        link(course, "synthesize")


def test_a_differing_birth_date_is_reported_and_not_refused(course):
    course.add_cbct()
    edit(course.folder / "rtplan.dcm", PatientBirthDate="19500101")
    assert "birth date in some RTPLAN differs" in " ".join(link(course).course.notes)


def test_protons_are_refused(course):
    course.add_cbct()
    builders.plan(
        course.folder / "rtplan.dcm", course.structures, 30, "PROTON", SOPInstanceUID=course.plan.SOPInstanceUID
    )
    with pytest.raises(Refusal, match="PROTON"):
        link(course)


def test_two_plans_on_one_ct_are_refused(course):
    course.add_cbct()
    boost = builders.plan(course.folder / "boost.dcm", course.structures, 5)
    builders.dose(course.folder / "boost_dose.dcm", slope, [0, 3], boost)
    with pytest.raises(Refusal, match="2 plans"):
        link(course)


def test_a_reg_whose_cbct_is_missing_is_refused(course):
    course.add_cbct(0)
    course.add_cbct(1)
    shutil.rmtree(course.folder / "day_1/cbct")
    with pytest.raises(Refusal, match="2026-03-03 lists is missing"):
        link(course)
    assert "2026-03-03 lists is missing" in link(course, allow_incomplete=True).course.notes[0]


@pytest.mark.parametrize("lost", ["ct/021.dcm", "day_0/cbct/001.dcm"])
def test_missing_end_slices_stop_the_work_until_a_person_accepts_them(course, lost):
    course.add_cbct()
    (course.folder / lost).unlink()
    with pytest.raises(Refusal, match="lacks 1 of the 21 slices"):
        link(course)
    assert "lacks 1 of the 21 slices" in " ".join(link(course, allow_incomplete=True).course.notes)


def test_a_gap_cannot_be_accepted(course):
    course.add_cbct()
    (course.folder / "ct/010.dcm").unlink()
    with pytest.raises(Refusal, match="has a gap"):
        link(course, allow_incomplete=True)


def test_one_uid_with_two_contents_is_refused(course):
    course.add_cbct()
    edit(shutil.copy(course.folder / "rtdose.dcm", course.folder / "rescaled.dcm"), DoseGridScaling=2e-5)
    with pytest.raises(Refusal, match="twice with different contents"):
        link(course)


def test_a_structure_set_is_not_put_on_another_ct_of_the_same_size(course):
    builders.ct(course.folder / "ct", limb, np.arange(-30, 31, 3), size=(48, 48), spacing=(2, 2))
    with pytest.raises(Refusal, match="drawn on a CT that is not here"):
        link(course, "synthesize")


@pytest.mark.parametrize("description", ["Thorax AVG", "4D MIP"])
def test_an_average_or_a_mip_is_not_synthesised(course, description):
    edit(course.folder / "ct", SeriesDescription=description)
    with pytest.raises(NotApplicable, match="already holds the motion"):
        link(course, "synthesize")


def test_inspect_says_what_would_run_and_what_is_missing(cli, course):
    for phase in (0, 33, 67):
        frame = uid.generate_uid(entropy_srcs=["4DCT"])
        builders.ct(
            course.folder / f"{phase}", limb, [0, 3], SeriesDescription=f"T={phase}%", FrameOfReferenceUID=frame
        )
    cases = cli("inspect", course.folder, "--json").json["cases"]
    assert sorted(case["state"] for case in cases) == ["ready", "ready", "waiting"]
    assert "No CBCT links to this plan" in cases[-1]["reason"]
    course.add_cbct()
    assert "1 of 30 fractions delivered" in cli("inspect", course.folder).out
