"""The breathing trace that --trace names: a Varian .vxp or a CSV.

The file's name and its text may identify a patient, so no message quotes either.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from dicomnode.errors import Refusal
from dicomnode.motion.cycle import FEWEST_BREATHS, Cycle
from dicomnode.pipelines.trace_tables import csv_cycle, split_rows
from dicomnode.pipelines.typed import number, numbers, read_lines

LARGEST_BYTES = 20 * 2**20
USUAL_LAYOUT = "amplitude,phase,timestamp,validflag,ttlin,mark,ttlout"  # version 1.5 ends before ttlout
PLAUSIBLE_MM = (1.0, 50.0)
PADDING = " \t,;\"'"  # what a spreadsheet adds to a header's lines


def read_trace(path: Path, patient_id: str) -> Cycle:
    """The trace's mean cycle. A .vxp of another patient is refused, unless `patient_id` is empty."""
    lines = read_lines(path, "the trace", LARGEST_BYTES)
    bare = [line.strip(PADDING).lower() for line in lines[:200]]
    if "[data]" in bare:
        start = bare.index("[data]") + 1
        # Blank lines stand in for the header, so that a message counts lines as an editor does.
        return _vxp_cycle(lines[: start - 1], [""] * start + lines[start:], patient_id.strip())
    if "[header]" in bare:
        raise Refusal("The trace has a .vxp's [Header] but no [Data]. Export it again.")
    return csv_cycle(lines)


def _vxp_cycle(head: list[str], body: list[str], patient_id: str) -> Cycle:
    header = {key.strip(PADDING).lower(): value.strip(PADDING) for key, _, value in (h.partition("=") for h in head)}
    notes = _check_patient(header.get("patient_id", ""), patient_id)
    layout = re.findall(r"\w+", (header.get("data_layout") or USUAL_LAYOUT).lower())
    if layout.count("amplitude") != 1 or layout.count("timestamp") != 1:
        raise Refusal("The trace's Data_layout must name amplitude and timestamp once each. Export it again.")
    rows = list(split_rows(body).values())
    if sum(any(row[len(layout) :]) for row in rows) > len(rows) / 2:
        raise Refusal("The trace's rows have more values than its Data_layout. Export it again, with decimal points.")
    cells = {name: [row[k] if k < len(row) else "" for row in rows] for k, name in enumerate(layout)}
    blank = [""] * len(rows)
    time_s, amplitude = numbers(cells["timestamp"]) / 1000, numbers(cells["amplitude"])
    valid = ~(numbers(cells.get("validflag", blank)) < 0)
    marked = valid & np.array([mark.upper() == "Z" for mark in cells.get("mark", blank)])
    if marked.sum() < FEWEST_BREATHS:
        marked = valid & (np.diff(numbers(cells.get("phase", blank)) % (2 * np.pi), prepend=0) < -np.pi)
    end_inhales_s = time_s[marked & np.isfinite(time_s)]
    cycle = Cycle.from_trace(time_s, np.where(valid, amplitude, np.nan), end_inhales_s=end_inhales_s)

    facts = cycle.facts | {"format": "vxp"}
    amplitude_mm = cycle.facts["amplitude"] * abs(number(header.get("scale_factor", "")))
    if PLAUSIBLE_MM[0] <= amplitude_mm <= PLAUSIBLE_MM[1]:
        facts |= {"amplitude": round(amplitude_mm, 2), "amplitude_unit": "mm"}
    else:
        notes.append(
            f"The trace has no Scale_factor that gives a marker amplitude of {PLAUSIBLE_MM[0]:g} to "
            f"{PLAUSIBLE_MM[1]:g} mm. The amplitude is reported as written; the phases do not depend on it."
        )
    rate = number(header.get("samples_per_second", ""))
    if abs(rate * np.median(np.diff(time_s[np.isfinite(time_s)])) - 1) > 0.25:
        notes.append("The trace's Samples_per_second disagrees with its timestamps, which were used. Check the period.")
    return replace(cycle, facts=facts, notes=(*notes, *cycle.notes))


def _check_patient(named: str, patient_id: str) -> list[str]:
    if not named or not patient_id:
        return [f"The {'CT' if named else 'trace'} has no patient ID. Check that the trace is this patient's."]
    as_windows_writes_it = patient_id.encode("cp1252", "backslashreplace").decode("utf-8", "backslashreplace")
    if named not in (patient_id, as_windows_writes_it):
        raise Refusal("The trace's Patient_ID is not the CT's patient ID. Give this patient's trace.")
    return []
