"""The alert during a simulated course of 35 fractions, against how the course truly ends, and its reports' sizes."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.adding import COURSE, STORE
from dicomnode import api
from dicomnode.pipelines.accumulate import accumulate
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.outlook import JUDGED, outlook
from dicomnode.pipelines.settings import Settings
from dicomnode.report.folder import write_result
from tests.builders import collect
from tests.real_data import CACHE, simulated_course

COURSES = {
    "deformed": (COURSE, (1, 5, 10, 20, 35)),
    "--scale 0": (("--scale", "0", "--cbcts", "5", "--planned", "35"), (1, 5)),
}


def scored(rows: list[dict[str, Any]], true: dict[str, Any]) -> list[str]:
    values = np.array([true[row["roi"]]["metrics"][row["metric"]] for row in rows])
    limits, low, high, verdicts = (np.array([row[key] for row in rows]) for key in ("limit", "low", "high", "verdict"))
    beyond = np.where(["<" in row["goal"] for row in rows], values > limits, values < limits)
    counts = (
        ", ".join(str((verdicts[truly] == verdict).sum()) for verdict in JUDGED[::-1]) for truly in (beyond, ~beyond)
    )
    return [f"{((low <= values) & (values <= high)).sum()} of {len(rows)}", *counts]


def main() -> None:
    print("| Course | After | Tolerance | Intervals hold | Truly beyond: missed, at risk, met | Truly within | MB |")
    for name, (options, stages) in COURSES.items():
        course = simulated_course(*options)
        planning = [path for path in (course / "input").iterdir() if not path.name.startswith("fraction")]
        # Without deformation the whole course's true dose is the plan's.
        dose = course / ("truth/dose.dcm" if name == "deformed" else "input/rtdose.dcm")
        true = api.dvh([dose, course / "input/rtstruct.dcm", course / "input/ct"])["structures"]
        for done in stages:
            settings, fractions = Settings(delivered=done), sorted(course.glob("input/fraction_*"))[:done]
            result = accumulate(only_case(collect(*planning, *fractions), "accumulate", settings), settings, STORE)
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                write_result(result, Path(folder))
                sizes = [f"{Path(folder, f'report.{kind}').stat().st_size / 1e6:.1f}" for kind in ("html", "pdf")]
            highest_gy = float(result.planned.values.max()) * 35 / done
            for percent in (5, 2):
                about = result.structures, result.course.outcomes, None, highest_gy
                rows = outlook([], *about, Settings(tolerance_percent=percent))["tolerances"]
                print("|", " | ".join([name, str(done), f"{percent}%", *scored(rows, true), ", ".join(sizes)]), "|")


if __name__ == "__main__":
    main()
