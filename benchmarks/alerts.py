"""The alert during a simulated course of 35 fractions, against how the course truly ends, and its reports' sizes."""

import tempfile
from pathlib import Path

import numpy as np

from dicomnode import api
from dicomnode.pipelines.accumulate import accumulate
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.settings import Settings
from dicomnode.report.folder import write_result
from tests.builders import collect
from tests.real_data import CACHE, simulated_course

COURSES = {
    "deformed": (("--seed", "7", "--cbcts", "35"), (1, 5, 10, 20, 35)),
    "--scale 0": (("--scale", "0", "--cbcts", "5", "--planned", "35"), (1, 5)),
}


def main() -> None:
    store = FractionStore(CACHE / "alert_fractions")
    print(
        "| Course | After | Alert | Intervals hold | Truly beyond: missed, at risk, met | Truly within | Brier | MB |"
    )
    for name, (options, stages) in COURSES.items():
        course = simulated_course(*options)
        planning = [path for path in (course / "input").iterdir() if not path.name.startswith("fraction")]
        # Without deformation the whole course's true dose is the plan's.
        dose = course / ("truth/dose.dcm" if name == "deformed" else "input/rtdose.dcm")
        true = api.dvh([dose, course / "input/rtstruct.dcm", course / "input/ct"])["structures"]
        for done in stages:
            settings, fractions = Settings(delivered=done), sorted(course.glob("input/fraction_*"))[:done]
            result = accumulate(only_case(collect(*planning, *fractions), "accumulate", settings), settings, store)
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                write_result(result, Path(folder))
                sizes = [f"{Path(folder, f'report.{kind}').stat().st_size / 1e6:.1f}" for kind in ("html", "pdf")]
            rows = result.summary["tolerances"]
            values = np.array([true[row["roi"]]["metrics"][row["metric"]] for row in rows])
            limits, low, high, odds = (
                np.array([r[k] for r in rows]) for k in ("limit", "low", "high", "probability_missed")
            )
            beyond = np.where(["<" in row["goal"] for row in rows], values > limits, values < limits)
            verdicts = np.array([row["verdict"] for row in rows])
            counts = [
                ", ".join(str((verdicts[truly] == verdict).sum()) for verdict in ("missed", "at risk", "met"))
                for truly in (beyond, ~beyond)
            ]
            held = f"{((low <= values) & (values <= high)).sum()} of {len(rows)}"
            cells = name, done, result.summary["alert"]["raised"], held, *counts, f"{((odds - beyond) ** 2).mean():.3f}"
            print("|", " | ".join(map(str, (*cells, ", ".join(sizes)))), "|", flush=True)


if __name__ == "__main__":
    main()
