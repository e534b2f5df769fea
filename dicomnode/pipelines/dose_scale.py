"""Whether a dose is for as many fractions as its summation type says. Some systems write FRACTION for one session."""

from dicomnode.dicom.rtplan import Prescription
from dicomnode.dicom.summation import PlanDose

LEAST_GY, MOST_GY = 0.25, 50.0  # the maximum of one fraction, in any course of several


def scale_doubt(dose: PlanDose, peak_gy: float, fractions: int, prescription: Prescription) -> str:
    """Why the dose, whose maximum is `peak_gy`, seems to be too high or low by its number of fractions. Or empty."""
    if fractions < 2:
        return ""
    said = f"{dose.first.name} is a {dose.first.detail['summation']} dose, which is for"
    # Plans state these loosely, so the dose must disagree with all that they state.
    totals = [*prescription.targets_gy, *([prescription.beams_gy * fractions] if prescription.beams_gy else [])]
    if dose.per_session:
        if peak_gy > MOST_GY or (totals and peak_gy > 0.9 * max(totals)):
            return f"{said} one session, yet its maximum of {peak_gy:.3g} Gy is that of all {fractions} fractions."
    elif peak_gy > fractions * MOST_GY or (
        fractions >= 5 and prescription.targets_gy and peak_gy > 0.9 * fractions * max(totals)
    ):
        return (
            f"{said} all {fractions} fractions, yet its maximum of {peak_gy:.3g} Gy gives each a whole course's dose."
        )
    elif all(peak_gy < 0.7 * total for total in totals) and peak_gy < max(
        [LEAST_GY * fractions, *(3 * total / fractions for total in totals)]
    ):
        stated = f", and the plan gives {min(totals):.3g} Gy" if totals else ""
        return f"{said} all {fractions} fractions, yet its maximum is only {peak_gy:.3g} Gy{stated}."
    return ""
