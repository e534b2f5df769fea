"""One CBCT of a course: its registration, and the dose that was recalculated on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from dicomnode.dicom.cbcts import DailyImage
from dicomnode.dicom.course import Course
from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.recalculated import Recalculated
from dicomnode.dicom.reg import read_rigid
from dicomnode.dicom.rtdose import read_dose
from dicomnode.dicom.writing import fingerprint
from dicomnode.dose.clouds import LARGEST_FACTOR
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines import views
from dicomnode.pipelines.alignment import Alignment
from dicomnode.pipelines.fraction_store import Fraction, FractionStore
from dicomnode.pipelines.result import digests
from dicomnode.pipelines.settings import Settings
from dicomnode.registration.images import Reference

LARGEST_ASSUMED_FACTOR = 1.3  # between a recalculated dose that does not say its fractions and the planned


def register_fraction(
    course: Course,
    image: DailyImage,
    reference: Reference,
    structures: Sequence[Structure],
    settings: Settings,
    store: FractionStore | None,
    blurred: Iterable[tuple[float, Reference]],
    breathing_key: str,
) -> Fraction:
    """Depends on no other CBCT, so neither the order of arrival nor a later one can change it."""
    device, frames = reference.image.device, (course.ct.frame, image.series.frame)
    key, judge = _key(course, image, settings, breathing_key, device.type), partial(_judge, image, settings)
    try:
        # Either kind of device's, or a GPU that is full once would have a whole course sent again.
        if store and (known := _stored(course, image, settings, breathing_key, store)):
            fraction = store.get(known, device)
            judge(fraction.facts["doubts"])
            return fraction
        to_scan, position = None, "rigid match, which assumes ideal setup"
        if image.chain:
            to_scan, position = read_rigid(image.chain).inverse(), "REG"
        elif image.positioned:
            to_scan, position = RigidTransform.identity(*frames), "already in the planning frame"
        seed = settings.seed * 2**20 + image.day.toordinal()
        alignment = Alignment.of(reference, read_ct(image.series), to_scan, settings, seed, judge, blurred, True)
        moved = alignment.propagate(structures)
    except Refusal as refusal:
        raise Refusal(f"{image.series.name} (series {image.series.uid}): {refusal}", refusal.waiver) from refusal
    objects = alignment.objects(moved, course.ct, image.series, key)
    facts = {"date": str(image.day), "position": position, **alignment.facts, "cut_off": moved.cut_off}
    facts |= {"series": image.series.uid, "registration_uid": str(objects[0].SOPInstanceUID)}
    fraction = Fraction(alignment.posterior, objects, facts, views.of_fraction(alignment, structures, moved))
    if store is None:
        return fraction
    store.put(key, fraction)
    return store.get(key, device)


def unregistered(course: Course, settings: Settings, breathing_keys: Sequence[str], store: FractionStore) -> list[str]:
    """The series of the CBCTs that no kind of device has registered, with any of those motions."""
    waiting = (i for i in course.images if not any(_stored(course, i, settings, key, store) for key in breathing_keys))
    return [image.series.uid for image in waiting]


def _stored(course: Course, image: DailyImage, settings: Settings, breathing_key: str, store: FractionStore) -> str:
    keys = (_key(course, image, settings, breathing_key, device) for device in ("cuda", "cpu"))
    return next((key for key in keys if key in store), "")


def _key(course: Course, image: DailyImage, settings: Settings, breathing_key: str, device: str) -> str:
    inputs = [*course.ct.images, course.structure_set, *image.inputs]
    return fingerprint(digests(inputs), settings.of("register"), breathing_key, device)


def _judge(image: DailyImage, settings: Settings, doubts: list[str]) -> None:
    if doubts and (waiver := f"registration:{image.series.uid}") not in settings.accepted:
        raise Refusal(
            f"The registration fails its checks. {' '.join(doubts)} Check the CBCT and its REG. Leave them out, or "
            "count the fraction all the same (--accept-registration with the series' UID, or release).",
            waiver,
        )


def read_recalculated(dose: Recalculated, planned_fractions: int, like: Volume) -> Volume:
    """One fraction's, in the CBCT's frame."""
    whole = read_dose(dose.parts).to(like.device)
    return Volume(whole.values / (dose.fractions or planned_fractions), whole.grid)


def check_recalculated(image: DailyImage, ratio: float, planned_fractions: int) -> None:
    """Anatomy cannot change a dose much, so one that is far from the planned is for another number of fractions."""
    assert image.dose is not None
    name = f"The dose recalculated on {image.series.name} ({image.dose.parts[0].uid})"
    if not ratio > 0:
        raise Refusal(f"{name} has no dose where the plan's is high. Export it again, or leave it out.")
    factor, limit = max(ratio, 1 / ratio), LARGEST_FACTOR if image.dose.stated else LARGEST_ASSUMED_FACTOR
    if factor > limit or (planned_fractions == 2 and abs(factor - 2) < 0.2):
        count = f"{image.dose.fractions} fractions" if image.dose.fractions else "the whole course"
        raise Refusal(
            f"{name} is {ratio:.2g} times the planned dose, if it is for {count}, as "
            f"{'its objects say' if image.dose.stated else 'was assumed'}. Send it with the plan that gives its "
            "number of fractions, or as the dose of one session, or leave it out."
        )
