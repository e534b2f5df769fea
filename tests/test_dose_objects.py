import pydicom
import pytest

from dicomnode.dicom.planning import doses_by_plan
from dicomnode.dicom.rtdose import read_dose
from dicomnode.pipelines.dose_objects import extra_objects
from dicomnode.pipelines.staging import save_object
from tests.builders import collect
from tests.validators import our_errors

NAMES = "low", "high", "eqd2", "bed"


@pytest.fixture
def extra(course):
    found = collect(course.folder)
    (structure_set,), (plan,), dose = found.structure_sets(), found.of_kind("RTPLAN"), found.of_kind("RTDOSE")

    def write(name, label="ACCUM 12/35 fx", **options):
        given = read_dose(dose), course.ct[0], structure_set, plan, 12, "key", label, "A notice.", ["1.2.3"]
        return extra_objects(name, *given, **options)

    return write


def test_each_extra_dose_says_first_what_it_is_and_has_a_plan_of_its_own(extra, course):
    plans, doses = zip(*map(extra, NAMES), strict=True)
    labels = ["LOW ACCUM 12/35", "HIGH ACCUM 12/35", "EQD2 ACCUM 12/35", "BED ACCUM 12/35"]
    assert [plan.RTPlanLabel for plan in plans] == labels
    assert [dose.SeriesDescription for dose in doses] == [f"{label} fx" for label in labels]
    assert len({o.SOPInstanceUID for o in plans + doses}) == len({o.SeriesInstanceUID for o in plans + doses}) == 8
    for plan, dose in zip(plans, doses, strict=True):
        assert dose.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == plan.SOPInstanceUID
        assert plan.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == course.plan.SOPInstanceUID
    assert [dose.DoseType for dose in doses] == ["PHYSICAL", "PHYSICAL", "EFFECTIVE", "EFFECTIVE"]
    weighted = ["121377" in [code.CodeValue for code in dose.DerivationCodeSequence] for dose in doses]
    assert weighted == [False, False, True, True]


def test_the_bounds_of_an_rbe_weighted_dose_are_effective(extra):
    assert extra("low", effective=True)[1].DoseType == "EFFECTIVE"


def test_a_short_label_never_ends_in_half_a_number(extra):
    assert extra("eqd2", "PROJECTED 35 fx")[0].RTPlanLabel == "EQD2 PROJECTED"


def test_an_extra_dose_is_valid_and_starts_no_course_but_has_a_dvh(extra, course, tmp_path, cli):
    for dataset in extra("eqd2"):
        save_object(dataset, tmp_path / "out")
    for path in (tmp_path / "out").rglob("*.dcm"):
        assert our_errors(path, course.folder / "ct/001.dcm") == [], pydicom.dcmread(path).Modality
    assert list(doses_by_plan(collect(course.folder, tmp_path / "out"))) == [course.plan.SOPInstanceUID]
    found = cli("dvh", tmp_path / "out", course.folder / "rtstruct.dcm", "--json").json
    assert found["structures"]["Cube"]["metrics"]["Dmean"] == pytest.approx(60, abs=0.01)
