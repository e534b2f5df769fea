"""No dose is counted twice, or for the wrong number of fractions."""

import numpy as np
import pydicom
import pytest

from dicomnode.dicom.rtdose import read_dose
from dicomnode.dicom.rtplan import read_prescription
from dicomnode.dicom.summation import plan_dose
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.dose_scale import scale_doubt
from dicomnode.pipelines.settings import Settings
from tests import builders
from tests.builders import collect, edit, item
from tests.real_data import unpacked


@pytest.fixture
def add(course):
    """A flat dose, in place of the course's own."""
    (course.folder / "rtdose.dcm").unlink()

    def run(name, gray, summation, beams=(), group=1, plans=None, **more):
        part = item(ReferencedFractionGroupNumber=group)
        part.ReferencedBeamSequence = [item(ReferencedBeamNumber=number) for number in beams]
        references = [builders.reference(p, ReferencedFractionGroupSequence=[part]) for p in plans or [course.plan]]
        own = {"DoseSummationType": summation, "ReferencedRTPlanSequence": references}
        flat = lambda x, y, z: 0 * x + gray  # noqa: E731
        return builders.dose(course.folder / f"{name}.dcm", flat, np.arange(-30, 31, 6), **own | more)

    return run


@pytest.fixture
def mean(cli, course):
    return lambda *options: pytest.approx(
        cli("dvh", course.folder, "--json", *options).json["structures"]["Cube"]["metrics"]["Dmean"]
    )


@pytest.mark.parametrize("summation", ["BEAM", "BEAM_SESSION", "FRACTION"])
def test_beams_are_summed_only_when_each_is_there_and_no_total_is(cli, course, add, mean, summation):
    add("first", 7, summation, [1])
    assert "doses for beams [1], and the plan has [1, 2]" in cli("dvh", course.folder).refusal
    add("second", 9, summation, [2])
    add("exported_again", 9, summation, [2])
    add("with_other_plans", 90, "MULTI_PLAN")
    assert mean() == 16
    collection = collect(course.folder)
    assert plan_dose(collection, collection.of_kind("RTDOSE")).per_session == (summation == "BEAM_SESSION")
    add("recomputed", 10, summation, [2])
    assert "doses for beams [1, 2, 2]" in cli("dvh", course.folder).refusal
    add("total", 17, "PLAN")
    assert mean() == 17


def test_a_dose_difference_or_a_relative_dose_hides_no_dose_in_gray(add, mean):
    add("error", 1, "PLAN", DoseType="ERROR")
    add("relative", 100, "PLAN", DoseUnits="RELATIVE")
    add("gray", 60, "FRACTION")
    assert mean() == 60


def test_without_its_plan_a_second_fraction_group_is_not_the_course(cli, course, add):
    add("boost", 10, "FRACTION", group=2)
    course.add_cbct()
    (course.folder / "rtplan.dcm").unlink()
    refusal = cli("accumulate", course.folder, "--fractions", 30, "--out", course.folder.parent / "out").refusal
    assert "no one fraction" in refusal


def test_physical_and_weighted_beams_are_not_added(cli, course, add):
    add("first", 7, "BEAM", [1])
    add("second", 9, "BEAM", [2], DoseType="EFFECTIVE")
    assert "EFFECTIVE and PHYSICAL" in cli("dvh", course.folder).refusal


def test_one_fraction_group_never_passes_for_the_plan(cli, course, add, mean):
    groups = [item(FractionGroupNumber=number, NumberOfFractionsPlanned=count) for number, count in ((1, 25), (2, 5))]
    edit(course.folder / "rtplan.dcm", FractionGroupSequence=groups)
    add("first", 50, "FRACTION", group=1)
    assert "doses for fraction groups [1], and the plan has [1, 2]" in cli("dvh", course.folder).refusal
    add("boost", 10, "FRACTION", group=2)
    assert mean() == 60
    course.add_cbct()
    assert "no one fraction" in cli("accumulate", course.folder, "--out", course.folder.parent / "out").refusal
    for group in groups:
        group.ReferencedBeamSequence = [item(ReferencedBeamNumber=number) for number in (1, 2)]
    edit(course.folder / "rtplan.dcm", FractionGroupSequence=groups)
    add("first", 25, "BEAM", [1], group=1)
    add("boost", 5, "BEAM", [2], group=2)
    assert "cannot be summed over the plan's fraction groups" in cli("dvh", course.folder).refusal


def test_a_session_that_is_as_high_as_all_the_beams_courses_is_held(cli, course, add):
    add("dose", 25, "FRACTION_SESSION")
    group = item(NumberOfFractionsPlanned=5, ReferencedBeamSequence=[item(BeamDose=2.5), item(BeamDose=2.5)])
    edit(course.folder / "rtplan.dcm", FractionGroupSequence=[group])
    course.add_cbct()
    assert "that of all 5 fractions" in cli("accumulate", course.folder, "--out", course.folder.parent / "out").refusal


@pytest.mark.parametrize("summation", ["MULTI_PLAN", "PLAN"])
def test_the_sum_of_two_plans_is_never_taken_for_one_of_them(cli, course, add, mean, summation):
    boost = builders.plan(course.folder / "boost.dcm", course.structures, 5, RTPlanLabel="Boost")
    both = add("both", 70, summation, plans=[course.plan, boost])
    course.add_cbct()
    assert mean() == 70
    assert "no one fraction" in cli("accumulate", course.folder, "--out", course.folder.parent / "out").refusal
    add("own", 60, "PLAN")
    add("boosts", 10, "PLAN", plans=[boost])
    assert "Choose one with --plan" in cli("dvh", course.folder).refusal
    assert [mean("--plan", name) for name in ("clinical", "Boost", both.SOPInstanceUID)] == [60, 10, 70]
    builders.record(course.folder / "record.dcm", course.plan, 1, builders.MONDAY)
    case = only_case(collect(course.folder), "accumulate", Settings())
    assert float(read_dose(case.course.dose.parts).values.max()) == pytest.approx(60)


@pytest.mark.parametrize(
    ("summation", "gray", "prescribed", "cause"),
    [
        ("FRACTION", 2.1, 60, "maximum is only 2.1 Gy, and the plan gives 60 Gy"),
        ("FRACTION", 2.1, None, "maximum is only 2.1 Gy"),
        ("PLAN", 1000, 30, "gives each a whole course's dose"),
        ("FRACTION_SESSION", 42, 40, "42 Gy is that of all 30 fractions"),
        ("FRACTION_SESSION", 63, None, "63 Gy is that of all 30 fractions"),
    ],
)
def test_a_dose_that_is_off_by_the_number_of_fractions_is_held(cli, course, add, summation, gray, prescribed, cause):
    add("dose", gray, summation)
    target = item(DoseReferenceType="TARGET", TargetPrescriptionDose=prescribed)
    edit(course.folder / "rtplan.dcm", DoseReferenceSequence=[target])
    course.add_cbct()
    assert cause in cli("accumulate", course.folder, "--out", course.folder.parent / "out").refusal
    assert cause in cli("dvh", course.folder, "--json").json["notes"][0]


@pytest.mark.parametrize("name", ["eclipse_with_dvh", "monaco_lung", "pinnacle_lung", "raystation_brain"])
def test_vendors_doses_are_for_the_whole_course_and_one_session_of_them_is_noticed(name):
    collection = collect(unpacked("vendors") / name)
    dose = plan_dose(collection, collection.of_kind("RTDOSE"))
    file, (fractions,) = pydicom.dcmread(dose.first.path, force=True), dose.plan.detail["fractions"]
    stored = np.frombuffer(file.PixelData, f"<u{file.BitsAllocated // 8}")
    peak = float(read_dose(dose.parts).values.max())
    assert peak == pytest.approx(stored.max() * file.DoseGridScaling)
    assert not dose.per_session
    assert not scale_doubt(dose, peak, fractions, read_prescription(dose.plan))
    assert scale_doubt(dose, 0.5, fractions, read_prescription(dose.plan))


def test_raystations_beams_add_up_to_its_plan_once_the_plan_is_the_same_patients(cli, tmp_path):
    for path in (unpacked("vendors") / "raystation_proton").iterdir():
        dataset = pydicom.dcmread(path)
        dataset.save_as(tmp_path / f"{dataset.get('DoseSummationType', dataset.Modality)}_{path.name}")

    def mean(*patterns):
        found = cli("dvh", *(path for pattern in patterns for path in tmp_path.glob(pattern)), "--json").json
        return found["structures"]["Cube101010"]["metrics"]["Dmean"], " ".join(found["notes"])

    total, notes = mean("*")
    assert "another patient ID than its dose, and was not used" in notes
    assert total == mean("PLAN*", "RTSTRUCT*")[0] == pytest.approx(2, rel=0.05)
    assert "the plan is not here" in cli("dvh", *tmp_path.glob("[BR]*")).refusal
    edit(*tmp_path.glob("RTPLAN*"), PatientID="WTR303030")
    assert mean("*")[0] == total
    assert mean("[BR]*")[0] == pytest.approx(total, rel=1e-3)
